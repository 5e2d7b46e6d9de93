"""The ``mmseg-osuda`` command. The package is imported only once the arguments have been parsed."""

import argparse
import gc
import io
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from importlib import import_module
from typing import Any


def _parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f'{text!r} is not a positive integer')
    return int(text)


def _parse_scale(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _parse_key_value(text: str) -> tuple[str, str]:
    key, sign, value = text.partition('=')
    if not (key and sign):
        raise argparse.ArgumentTypeError(f'{text!r} is not KEY=VALUE')
    return key, value


_OPTIONS: dict[str, Any] = dict(
    nargs='+', action='extend', type=_parse_key_value, default=[], dest='options', metavar='KEY=VALUE'
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser('mmseg-osuda', description='Adapt an MMSeg model to new images, without labels.')
    commands = parser.add_subparsers(dest='command', required=True, metavar='COMMAND')

    def add_model_arguments(add: Any) -> None:
        add('config', metavar='CONFIG', help="the model's MMSeg config")
        add('checkpoint', metavar='CHECKPOINT', help='its weights')

    def add_value_options(add: Any) -> None:
        add('--bands', type=_parse_positive_integer, nargs='+', metavar='N',
            help="the files' bands that the model gets, from 1")  # fmt: skip
        add('--range', type=float, nargs=2, dest='value_range', metavar=('LOW', 'HIGH'),
            help="the values that become 0 and 255 (default: the checkpoint's or the file's)")  # fmt: skip

    def add_command(name: str, summary: str, model: bool = False, out: str = '') -> Any:
        add = commands.add_parser(name, help=summary, description=summary).add_argument
        if model:
            add_model_arguments(add)
            add('images', metavar='IMAGES', help='a directory of images, an image or a video')
            add('--scale', type=_parse_scale, metavar='S', help="a factor on the images' own size, or fit: the "
                "config's size (default: 1 for georeferenced and aerial images, otherwise fit)")  # fmt: skip
            add_value_options(add)
            add('--nodata', type=float, metavar='V', help="the value of pixels without data (default: the file's)")
            add('--device', metavar='NAME', help='cpu, cuda or cuda:N (default: a GPU if there is one)')
        if out:
            add('--out', required=True, metavar='DIR', help=out)
        add('--json', action='store_true', help='print the result as one JSON object, and nothing else')
        return add

    output_help = 'a new or empty directory for the results'

    def add_label_options(add: Any) -> None:
        scope = '; prefix it with source=, val= or target= to apply it to those labels only'
        add('--label-format', action='append', metavar='NAME',
            help='the format, if ambiguous: masks, class-ids, labelme, coco, cvat, label-studio, roboflow or '
            f'geojson{scope}')  # fmt: skip
        add('--class-map', action='append', metavar='FILE',
            help=f"a JSON map from the labels' names, ids or colours to classes, or a class list{scope}")  # fmt: skip
        add('--label-suffix', action='append', metavar='TEXT', help=f"the end of the masks' file names{scope}")

    def add_keep_all_option(add: Any) -> None:
        add('--keep-all-images', action='store_true', help='also use images that look blank, like masks, or '
            'unlike the others')  # fmt: skip

    def add_labelling_options(add: Any) -> None:
        repeatable = '; may be repeated, and the later one wins where they conflict'
        add('--answers', action='append', metavar='FILE',
            help=f'the answers.json that the page of `ask` saves{repeatable}')  # fmt: skip
        add('--target-labels', action='append', metavar='PATH',
            help=f'labels for a few of the images, as masks or a labelling tool\'s export{repeatable}')  # fmt: skip
        add('--previous', metavar='DIR', help='the --out of a finished adapt, whose model and annotations are used')
        add('--source-images', metavar='D', help='labelled images like those the model was trained on')
        add('--source-labels', metavar='PATH', help='their labels')
        add_label_options(add)
        add('--teacher', nargs=2, action='append', default=[], dest='teachers', metavar=('CONFIG', 'CHECKPOINT'),
            help='a further source model; may be repeated')  # fmt: skip
        add('--encoder', default=argparse.SUPPRESS, metavar='NAME', help='the DINOv2 that refines the labels: a hub '
            'name, a directory, or none (default: facebook/dinov2-small, downloaded on first use)')  # fmt: skip
        add('--cache', metavar='DIR', help='keep encoder features here, for later commands (default: $OSUDA_CACHE)')
        add_keep_all_option(add)
        add('--cfg-options', **_OPTIONS, help="changes to the recipe's config")

    def add_devices_option(add: Any) -> None:
        add('--devices', type=_parse_positive_integer, default=1, metavar='N',
            help='share the work among N GPUs, or N processes on a CPU (default: 1)')  # fmt: skip

    def add_mask_options(add: Any) -> None:
        add('--format', metavar='NAME', help='also write pre-labels for a tool: cvat, label-studio, coco or geojson')
        add('--confidence', action='store_true', help='also write a confidence map for each image')

    add = add_command('adapt', 'adapt a model to unlabelled images', model=True, out=output_help)
    add_devices_option(add)
    add_labelling_options(add)
    add('--val-images', metavar='D', help='labelled target images, to check the result with')
    add('--val-labels', metavar='PATH', help='their labels')
    add('--method', metavar='NAME', help='one-shot, source-free, source-and-target or multi-source (by default, '
        "whichever suits the inputs), or a paper's recipe: sm-ppm, self-training, norm-update, dacs, mic, tent, cotta "
        'or fda')  # fmt: skip
    add(
        '--max-iters',
        type=_parse_positive_integer,
        metavar='N',
        help='training steps (by default, set by the number of images)',
    )
    add('--time-budget', type=float, metavar='MINUTES', help='size the run to take about this long')
    add('--seed', type=int, default=0, metavar='N', help='the random seed (default: 0)')
    add('--config-only', action='store_true', help='write DIR/config.py and stop')
    add('--resume', action='store_true', help='resume the unfinished run in DIR')
    add = add_command('label', 'write refined labels as masks and overlays', model=True, out=output_help)
    add_devices_option(add)
    add_labelling_options(add)
    add_mask_options(add)
    add = add_command('ask', 'write a page of questions about single pixels', model=True, out=output_help)
    add('--questions', type=_parse_positive_integer, default=100, metavar='N', help='how many to ask (default: 100)')
    add_labelling_options(add)
    adapt_help = 'adapt to each image before predicting it'
    add = add_command('predict', 'write masks and overlays', model=True, out=output_help)
    add_devices_option(add)
    add('--adapt', action='store_true', help=adapt_help)
    add_mask_options(add)
    add('--float32', action='store_true', help='do not use bfloat16, which is faster but changes a few pixels')
    add('--resume', action='store_true', help='resume the run in DIR, or predict the images that were added since')
    add('--cfg-options', **_OPTIONS, help="changes to the model's config")
    add = add_command(
        'evaluate', 'print IoU for each class or, without LABELS, whether adapting is likely to help', model=True
    )
    add('labels', nargs='?', metavar='LABELS', help="the images' labels")
    add_label_options(add)
    add('--adapt', action='store_true', help=adapt_help)
    add_keep_all_option(add)
    add('--cfg-options', **_OPTIONS, help="changes to the model's config")
    add = add_command('export', 'write a model as an ONNX file that maps an RGB image to its mask')
    add_model_arguments(add)
    add('--out', required=True, metavar='FILE', help='the new file, such as model.onnx')
    add('--images', metavar='PATH', help='images to check the graph on (default: a generated one)')
    add('--size', type=_parse_positive_integer, nargs=2, metavar=('WIDTH', 'HEIGHT'),
        help='export for this one image size (default: any size)')  # fmt: skip
    add_value_options(add)
    add('--cfg-options', **_OPTIONS, help="changes to the model's config")
    add = add_command('demo', 'train and adapt a small model on generated scenes', out=output_help)
    add('--max-iters', type=_parse_positive_integer, metavar='N', help='limit every training run to N steps')
    add = add_command('convert', 'turn a published DeepLabV2 checkpoint into a plain one', out=output_help)
    add('checkpoint', metavar='CHECKPOINT', help='the published file')
    add('--origin', metavar='NAME', help='the code base it comes from; leave it out to see the names')
    add('--classes', nargs='+', metavar='NAME', help="its classes, unless they are Cityscapes' 19 or SYNTHIA's 16")
    add_command('configs', 'copy the shipped configs and training scripts', out=output_help)
    add = add_command(
        'grid', 'run a protocol and print its tables', out='where runs are kept; finished ones are skipped'
    )
    add('protocol', metavar='PROTOCOL', help='a file such as configs/protocols/streets.py')
    add(
        '--jobs',
        type=_parse_positive_integer,
        default=1,
        metavar='N',
        help='the number of concurrent runs (default: 1)',
    )
    add('--only', default='*', metavar='GLOB', help='run only the matching table/row/column/repeat names')
    add('--keep-models', action='store_true', help="keep every run's model.pth")
    add('--cfg-options', **_OPTIONS, help='options for every run')
    return parser


@contextmanager
def _freeze_imported_objects() -> Iterator[None]:
    """Exempt what torch and MMSeg import from garbage collection, which would take a seventh of start-up."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def _parse_arguments(argv: Sequence[str] | None) -> dict[str, Any]:
    parser = build_parser()
    arguments, unparsed = parser.parse_known_args(argv)
    # Before Python 3.12, argparse skips an optional positional argument if an option precedes it.
    if unparsed and not unparsed[0].startswith('-') and getattr(arguments, 'labels', '') is None:
        arguments.labels = unparsed.pop(0)
    if unparsed:
        parser.error(f'unrecognized arguments: {" ".join(unparsed)}')
    return vars(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse_arguments(argv)
    command, as_json = arguments.pop('command'), arguments.pop('json')
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')  # MMSeg's are about its own internals.
        try:
            with redirect_stdout(io.StringIO()), _freeze_imported_objects() if argv is None else nullcontext():
                from mmseg_osuda.cli_output import print_json, print_text  # Absolute, for the launcher.
                from mmseg_osuda.utils.errors import InputError
        except ImportError as error:
            print(f'error: {error}', file=sys.stderr)
            return 1
        try:
            if 'options' in arguments:
                from mmseg_osuda.io.config_files import parse_option_value

                arguments['options'] = {key: parse_option_value(value) for key, value in arguments['options']}
            package = 'experiments' if command == 'grid' else 'apis'
            run = getattr(import_module(f'mmseg_osuda.{package}.{command}'), command)
            with redirect_stdout(sys.stderr) if as_json else nullcontext():  # A model may print as it is built.
                result = run(**arguments)
            if as_json:
                print_json(command, result)
            else:
                print_text(command, arguments, result)
        except (InputError, OSError) as error:
            print(f'error: {error}', file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            resume = ' To go on, run the same command with --resume.'
            resume_advice = dict(adapt=resume, predict=resume, grid=' To go on, run it again.')
            print(f'\nInterrupted.{resume_advice.get(command, "")}', file=sys.stderr)
            return 130
    return 0


if __name__ == '__main__':
    sys.exit(main())
