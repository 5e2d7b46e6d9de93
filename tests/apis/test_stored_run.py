"""Resumes runs that commits ecfcb47 and cb067c7 started, and that were killed in training. See tests/stored/README.md.

The stored digests are reimplemented here, and not imported, so that a change to the package's digests fails a test.
"""

import hashlib
import inspect
import json
import runpy
import tarfile
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from support import ROOT, assert_same_weights, run_training

import mmseg_osuda
from mmseg_osuda.io.checkpoints.checkpoint_reader import read_checkpoint
from mmseg_osuda.utils.global_state import preserve_global_state

SAVED_ITERATION, LAST_ITERATION = 20, 30
TARGET_FILES = [f'night/images/{index:03d}.png' for index in range(6)]
SOURCE_FILES = [f'day/{name}/{index:03d}.png' for index in range(4) for name in ('images', 'labels')]
REQUEST, MANIFEST = 'out/work/request.json', 'out/work/pseudo_labels/manifest.json'
TOLERANCE = dict(rtol=1e-4, atol=1e-5)


def compute_digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def compute_path_digests(directory, recorded_directory):
    """Return the path-dependent digests, by file and key, of the files in ``directory`` at ``recorded_directory``."""

    def list_sizes(files):
        return [(str(recorded_directory / file), (directory / file).stat().st_size) for file in files]

    def relocate(text):
        return text.replace(str(directory), str(recorded_directory))

    config = runpy.run_path(str(directory / 'out/config.py'))
    model, dataset = config['model'], config['train_dataloader']['dataset']
    [source] = model['sources']
    weights_digest = hashlib.sha256((directory / 'out/work/inputs/source_0.pth').read_bytes()).hexdigest()
    refiner = dict(model['refiner'], encoder=str(recorded_directory / 'encoder'))
    settings = dict(prior=0.4, threshold=0.0, per_class=True, amp=True)
    if 'known' in dataset:  # Format 2.
        listing = json.loads(relocate((directory / 'out/work/inputs/known.json').read_text()))
        annotation_digest = compute_digest([{entry['img_path']: entry for entry in listing}, []])
        source_files = []
        labelling = [settings | model['labelling'], [refiner, *model['more_refiners']], annotation_digest]
    else:
        source_files, labelling = SOURCE_FILES, [settings, refiner]
    files = TARGET_FILES + source_files
    times = [(directory / file).stat().st_mtime_ns for file in files]
    label_dependencies = [
        [(source['model'], source['classes'], weights_digest)],
        source['classes'],
        [(*entry, time) for entry, time in zip(list_sizes(files), times, strict=True)],
        dataset['load_pipeline'],
        *labelling,
    ]
    return {
        REQUEST: dict(
            images=compute_digest(list_sizes(TARGET_FILES)), source_data=compute_digest(list_sizes(source_files))
        ),
        MANIFEST: dict(digest=compute_digest(label_dependencies)),
    }


def extract_archive(name, tmp_path):
    """Extract a stored run as if its inputs had always been there. Its paths to its own files remain stale."""
    directory, original_directory = tmp_path.resolve() / 'stored', Path('/tmp', name)
    with tarfile.open(ROOT / 'tests' / 'stored' / f'{name}.tar.gz') as archive:
        archive.extractall(directory)
    for file, digests in compute_path_digests(directory, original_directory).items():
        assert digests.items() <= json.loads((directory / file).read_text()).items()

    for file in (*directory.glob('out/**/*.json'), *directory.glob('out/**/config.py')):
        text = file.read_text()
        for input_name in ('day', 'night', 'encoder'):
            text = text.replace(str(original_directory / input_name), str(directory / input_name))
        file.write_text(text)
    for file, digests in compute_path_digests(directory, directory).items():
        (directory / file).write_text(json.dumps(json.loads((directory / file).read_text()) | digests))
    return directory


@pytest.fixture
def optimizer_steps(monkeypatch):
    """The optimizer's class name for every step taken. Hooks would not do: torch 2.1 disables them after compiling."""
    names = []

    def wrap_step(step):
        def record_step(optimizer, *arguments, **options):
            names.append(type(optimizer).__name__)
            return step(optimizer, *arguments, **options)

        return record_step

    classes = filter(inspect.isclass, vars(torch.optim).values())
    # Collected before patching, because some classes inherit `step`.
    steps = {cls: cls.step for cls in classes if issubclass(cls, torch.optim.Optimizer)}
    for optimizer_class, step in steps.items():
        monkeypatch.setattr(optimizer_class, 'step', wrap_step(step))
    return names


def get_label_times(directory):
    times = {file.name: file.stat().st_mtime_ns for file in directory.glob('out/work/pseudo_labels/*.png')}
    assert len(times) == len(TARGET_FILES)
    return times


def read_weights(path):
    return torch.load(path, weights_only=True)['state_dict']


def resume_adapt(directory, optimizer_steps, **arguments):
    """Finish the stored run with `adapt`, and assert that it only trains the remaining iterations."""
    label_times = get_label_times(directory)
    result = mmseg_osuda.adapt(
        *(directory / name for name in ('model.py', 'source.pth', 'night/images', 'out')),
        encoder=directory / 'encoder',
        max_iters=LAST_ITERATION,
        options={'optim_wrapper.type': 'OptimWrapper', 'default_hooks.checkpoint.interval': SAVED_ITERATION},
        resume=True,
        **arguments,
    )
    # Labelling again would add the steps of the refiner's L-BFGS.
    assert optimizer_steps == ['AdamW'] * (LAST_ITERATION - SAVED_ITERATION)
    assert get_label_times(directory) == label_times
    assert result.report.is_file()
    assert json.loads((directory / 'out/summary.json').read_text())['iterations'] == LAST_ITERATION
    return result


def assert_student_matches_cb067c7(directory):
    student = read_checkpoint(directory / f'out/work/iter_{LAST_ITERATION}.pth').weights
    assert_same_weights(student, read_weights(directory / 'student_by_cb067c7.pth'), **TOLERANCE)


def test_adapt_resumes_format_1_run(optimizer_steps, tmp_path):
    directory = extract_archive('format_1', tmp_path)
    source_data = dict(source_images=directory / 'day/images', source_labels=directory / 'day/labels')
    result = resume_adapt(directory, optimizer_steps, **source_data)
    expected = read_weights(directory / 'resumed_by_ecfcb47.pth')
    # On new night scenes this student scores 8 mIoU and its source model 12, so selection keeps the source model.
    assert_same_weights(read_weights(directory / 'out/adapted.pth'), expected, **TOLERANCE)
    assert_same_weights(read_weights(result.model), read_weights(directory / 'source.pth'))


def test_adapt_resumes_format_2_run_with_answers(optimizer_steps, tmp_path):
    directory = extract_archive('format_2', tmp_path)
    selection = resume_adapt(directory, optimizer_steps, answers=directory / 'answers.json').summary['selection']
    assert_student_matches_cb067c7(directory)
    assert selection['chosen_by'] == 'guard'
    assert [student['source_share'] for student in selection['blends']] == [0.75, 0.4, 0.25, 0]


def test_runner_resumes_saved_format_2_config(optimizer_steps, tmp_path):
    """As ``tools/train.py --resume`` does: MMEngine reads the config, and `Runner.from_cfg` builds the run."""
    directory = extract_archive('format_2', tmp_path)
    label_times, config = get_label_times(directory), Config.fromfile(directory / 'out/config.py')
    config.resume = True
    with preserve_global_state():
        run_training(config)
    assert optimizer_steps == ['AdamW'] * (LAST_ITERATION - SAVED_ITERATION)
    assert get_label_times(directory) == label_times
    assert_student_matches_cb067c7(directory)
