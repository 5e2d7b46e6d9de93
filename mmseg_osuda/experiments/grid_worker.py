"""Executes one run of a protocol: ``python -m mmseg_osuda.experiments.grid_worker DIRECTORY train|test``."""

import shutil
import sys
from copy import deepcopy
from pathlib import Path

from mmengine.runner import Runner

from ..apis.adapt import adapt
from ..apis.evaluate import evaluate
from ..evaluation.iou import ExactIoUMetric, build_class_metrics
from ..inputs.source_model import read_source_model
from ..io.checkpoints.checkpoint_writer import save_inference_checkpoint
from ..io.checkpoints.latest import find_resume_checkpoint
from ..io.config_files import read_config
from ..models.adapters.base import Adapter
from ..recipes.run_directory import RunDirectory
from ..utils.files import write_json
from .mask_scoring import ModelScorer
from .no_harm import NoHarmCase
from .simulated import SimulatedUser


def execute_run(directory: Path, train: bool) -> None:
    """Execute ``run.py`` in ``directory``, resuming from its last checkpoint, and write ``result.json``."""
    config = read_config(directory / 'run.py')
    config.val_cfg = config.val_dataloader = config.val_evaluator = None
    if arguments := config.get('evaluate'):
        scores = evaluate(directory / 'run.py', config.load_from, **arguments)
        return write_json(directory / 'result.json', dict(mIoU=scores.miou) | build_class_metrics(scores.iou))
    if arguments := config.get('no_harm'):
        case = NoHarmCase(directory / 'run.py', config.load_from, directory, **arguments)
        return write_json(directory / 'result.json', case.measure_changes())
    model, user = (directory / 'run.py', config.load_from), None
    arguments = deepcopy(config.get('adapt') or config.get('label'))  # A Runner cannot log the paths added below.
    if settings := config.get('user'):
        user = SimulatedUser(**settings)
        ask_arguments = {key: arguments[key] for key in ('encoder', 'options') if key in arguments}
        arguments.update(user.write_annotations(*model, arguments.images, directory, **ask_arguments))
        if config.get('label'):
            miou = user.score_labels(*model, directory=directory, **arguments)
            return write_json(directory / 'result.json', dict(mIoU=miou))
    if arguments:
        if teachers := config.get('teachers'):
            arguments.teachers = [(directory / 'run.py', checkpoint) for checkpoint in teachers.values()]
        adapted = adapt(*model, out=directory / 'adapt', resume=True, **arguments)
        if user:
            write_json(directory / 'spot_check.json', user.run_spot_check(*model, adapted.model, arguments.images))
        config.load_from, train = str(shutil.copy(adapted.model, directory)), False
        rejected = RunDirectory(directory / 'adapt').rejected_model
        if rejected.exists() and not config.get('test_set'):  # Its score shows whether the selection was correct.
            rejected_config = deepcopy(config)
            rejected_config.load_from = str(rejected)
            write_json(directory / 'rejected.json', Runner.from_cfg(rejected_config).test())
    if test_set := config.get('test_set'):
        scorer = ModelScorer(read_source_model(directory / 'run.py', config.load_from), test_set.get('class_map'))
        [miou] = scorer.score_models([scorer.model.weights], test_set.images, test_set.labels)
        return write_json(directory / 'result.json', dict(mIoU=miou))
    runner = Runner.from_cfg(config)
    if train:
        if checkpoint_path := find_resume_checkpoint(directory):
            runner._resume = True
            if not isinstance(runner.model, Adapter):  # An adapter finds it itself, and needs load_from unchanged.
                runner._load_from = checkpoint_path
        runner.train()
        metainfo = runner.train_dataloader.dataset.metainfo
        save_inference_checkpoint(directory / 'model.pth', runner.model.state_dict(), metainfo)
    for metric in runner.test_evaluator.metrics:
        if isinstance(metric, ExactIoUMetric):
            metric.per_class = True
    for _ in range(config.get('test_passes', 1)):  # An online adapter keeps its state.
        metrics = runner.test()
    write_json(directory / 'result.json', metrics)


if __name__ == '__main__':
    execute_run(Path(sys.argv[1]), sys.argv[2] == 'train')
