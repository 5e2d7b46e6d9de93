"""``adapt`` in a subprocess that is killed or cannot write its files."""

import signal
import sys

import pytest
import torch
from support import assert_same_weights, run_command

from mmseg_osuda.cli import main
from mmseg_osuda.io.checkpoints.checkpoint_reader import load_checkpoint_safely, read_checkpoint

pytestmark = pytest.mark.slow

# Runs the command and sends itself SIGKILL after the Nth call of a function. If that call wrote a file through
# LocalBackend, the file is first truncated to half its size.
KILL_SCRIPT = """
import os, pkgutil, signal, sys
from mmseg_osuda.cli import main
owner, name, call_count, *command = sys.argv[1:]
owner, remaining_calls = pkgutil.resolve_name(owner), int(call_count)
original = getattr(owner, name)

def kill_on_last_call(*args, **kwargs):
    global remaining_calls
    result, remaining_calls = original(*args, **kwargs), remaining_calls - 1
    if not remaining_calls:
        if owner.__name__ == 'LocalBackend':
            os.truncate(args[2], len(args[1]) // 2)
        os.kill(os.getpid(), signal.SIGKILL)
    return result

setattr(owner, name, kill_on_last_call)
main(command)
"""
FILE_SIZE_LIMIT_SCRIPT = """
import resource, sys
from mmseg_osuda.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture(scope='module')
def command(user_config, source, data, encoder):
    day = data / 'day'
    inputs = ['--source-images', day / 'images', '--source-labels', day / 'labels', '--encoder', encoder]
    options = ['--max-iters', 7, '--cfg-options', 'default_hooks.checkpoint.interval=2']
    options.append('model.labelling.only_refined=False')  # These are source images, so the run would stop early.
    return [*map(str, ['adapt', user_config, source, day / 'images', *inputs, *options]), '--resume', '--out']


@pytest.fixture(scope='module')
def unbroken(command, tmp_path_factory):
    out = tmp_path_factory.mktemp('unbroken')
    assert main([*command, str(out)]) == 0
    return read_checkpoint(out / 'work' / 'iter_7.pth').weights


def run_script(script, *arguments):
    environment = dict(OMP_NUM_THREADS=str(torch.get_num_threads()))
    return run_command(sys.executable, '-c', script, *arguments, check=False, env=environment)


def assert_resumes(command, out, unbroken):
    assert main([*command, str(out)]) == 0
    assert_same_weights(read_checkpoint(out / 'work' / 'iter_7.pth').weights, unbroken)
    assert not list(out.rglob('.partial-*'))


def test_adapt_resumes_after_sigkill_in_every_phase(command, unbroken, tmp_path):
    for kill_point, expected_checkpoints in (
        (('pathlib:Path', 'write_text', 1), []),
        (('mmseg_osuda.ops.norm_statistics', 'convert_to_sums', 30), []),
        (('mmseg_osuda.pseudo_labels.store:PseudoLabelStore', 'put', 3), []),
        (('mmseg_osuda.datasets.transforms.mixing', 'apply_collage', 3), []),
        (('mmengine.fileio:LocalBackend', 'put', 2), ['iter_2.pth']),
    ):
        process = run_script(KILL_SCRIPT, *kill_point, *command, tmp_path)
        assert process.returncode == -signal.SIGKILL, process.stderr
        checkpoints = sorted(tmp_path.glob('work/iter_*.pth'))
        assert [path.name for path in checkpoints] == expected_checkpoints
        assert all(map(load_checkpoint_safely, checkpoints))
        assert not (tmp_path / 'model.pth').exists()
    assert_resumes(command, tmp_path, unbroken)


def test_adapt_resumes_after_file_size_limit_errors(command, unbroken, source, tmp_path):
    """The first limit stops the copy of the source weights, and the second a checkpoint with its optimizer state."""
    for limit in (source.stat().st_size // 10, source.stat().st_size * 2 // 3):
        process = run_script(FILE_SIZE_LIMIT_SCRIPT, limit, *command, tmp_path)
        error = process.stderr.splitlines()[-1]
        assert process.returncode == 1, process.stderr
        assert error.startswith('error: '), process.stderr
        assert str(tmp_path) in error, process.stderr
        assert all(map(load_checkpoint_safely, tmp_path.rglob('*.pth')))
        assert not list(tmp_path.glob('work/iter_*'))
    assert (tmp_path / 'work' / 'pseudo_labels' / 'manifest.json').exists()
    assert_resumes(command, tmp_path, unbroken)


def test_adapt_writes_only_to_output_directory(command, data, tmp_path):
    home_directory, inputs = tmp_path / 'home', sorted(data.rglob('*'))
    home_directory.mkdir()
    environment = dict.fromkeys(('HOME', 'TMPDIR', 'XDG_CACHE_HOME', 'XDG_CONFIG_HOME'), str(home_directory))
    run_command('mmseg-osuda', *command, tmp_path / 'out', cwd=home_directory, env=environment)
    written_names = {path.relative_to(home_directory).parts[0] for path in home_directory.rglob('*') if path.is_file()}
    assert written_names <= {'matplotlib', 'YAPF'}  # These packages write caches when MMEngine imports them.
    assert sorted(data.rglob('*')) == inputs
