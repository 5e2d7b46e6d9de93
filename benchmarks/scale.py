"""Measures the commands' time and memory against the number of images. See docs/speed.md."""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.cases import LABEL, LOAD, PACK
from benchmarks.process import CLI_SCRIPT, PRINT_PEAK_MEMORY, time_script
from mmseg_osuda.apis import demo_scenes
from mmseg_osuda.apis.demo import train_source
from mmseg_osuda.io.config_files import read_config, write_config
from mmseg_osuda.pseudo_labels.encoders import DEFAULT_ENCODER

STOCK_TEST_SCRIPT = f"""
import sys
from benchmarks.measure import *
Runner.from_cfg(read_config(sys.argv[1])).test(){PRINT_PEAK_MEMORY}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--counts', type=int, nargs='+', default=[100, 1000, 10_000], help='numbers of images')
    parser.add_argument('--encoder', default=DEFAULT_ENCODER, help='passed to adapt')
    parser.add_argument('--no-evaluate', action='store_true', help="skip evaluate and MMSeg's test loop")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        demo_scenes.write_scenes(Path(temporary, 'data', 'day'), 16, seed=0, night=False)
        model = train_source(Path(temporary), 50)
        for count in arguments.counts:
            print(f'{count} images')
            directory = Path(temporary, str(count))
            demo_scenes.write_scenes(directory, count, seed=1, night=True)
            inputs = *model, directory / 'images'
            options = '--max-iters', 20, '--encoder', arguments.encoder
            time_script('adapt', CLI_SCRIPT, 'adapt', *inputs, '--out', directory / 'adapted', *options)
            time_script('predict', CLI_SCRIPT, 'predict', *inputs, '--out', directory / 'predicted')
            if arguments.no_evaluate:
                continue
            time_script('evaluate', CLI_SCRIPT, 'evaluate', *inputs, directory / 'labels')
            stock = read_config(model[0])
            dataset = dict(stock.train_dataloader.dataset, data_root=str(directory), pipeline=[LOAD, LABEL, PACK])
            loader = dict(dataset=dataset, sampler=dict(type='DefaultSampler', shuffle=False))
            stock.update(test_dataloader=loader, test_cfg={}, test_evaluator=dict(type='IoUMetric'))
            stock.load_from = str(model[1])
            write_config(directory / 'stock.py', stock)
            time_script('IoUMetric', STOCK_TEST_SCRIPT, directory / 'stock.py')


if __name__ == '__main__':
    main()
