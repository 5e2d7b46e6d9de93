import shutil
import sys
import zipfile

import pytest
from support import ROOT, run_command

from mmseg_osuda.utils import installation


@pytest.mark.slow
def test_wheel_runs_outside_checkout(user_config, source, data, encoder, tmp_path):
    ignored = shutil.ignore_patterns('.*', '*.egg-info', 'build', 'data', 'work_dirs', '__pycache__', '*.pth')
    checkout = shutil.copytree(ROOT, tmp_path / 'copy', ignore=ignored)
    run_command(sys.executable, '-m', 'pip', 'wheel', '--no-deps', '--no-build-isolation', '-w', tmp_path, checkout)
    shutil.rmtree(checkout)
    with zipfile.ZipFile(next(tmp_path.glob('*.whl'))) as wheel:
        wheel.extractall(tmp_path / 'site')
    metadata = next(tmp_path.glob('site/*.dist-info/METADATA')).read_text(encoding='utf-8').splitlines()
    required = [line for line in metadata if line.startswith('Requires-Dist') and 'extra ==' not in line]
    assert required
    assert not any(word in line for line in required for word in ('mm', 'torch', 'numpy', 'opencv'))
    program = (
        'import atexit, sys, mmseg_osuda_launcher as launcher;'
        "atexit.register(lambda: print(getattr(sys.modules.get('mmseg_osuda'), '__file__', 'not imported')));"
        'launcher.main()'
    )
    process_options = dict(cwd=tmp_path, env=dict(PYTHONPATH=str(tmp_path / 'site')))
    assert run_command(sys.executable, '-c', program, '--help', **process_options).stdout.endswith('not imported\n')
    run_command(
        sys.executable, ROOT / 'tests/tutorial.py', user_config, source, data / 'night', encoder, **process_options
    )
    process = run_command(sys.executable, '-c', program, 'configs', '--out', 'copied', **process_options)
    assert str(tmp_path / 'site') in process.stdout
    for name in ('configs/_base_/plugin.py', 'configs/components/*.py', 'tools/*.*'):
        expected = {path.name: path.read_bytes() for path in ROOT.glob(name)}
        assert expected
        assert {path.name: path.read_bytes() for path in tmp_path.glob(f'copied/{name}')} == expected


def test_launcher_prints_one_line_error_without_mmseg():
    program = "import sys, mmseg_osuda_launcher as launcher; sys.modules['mmseg'] = None; launcher.main()"
    process = run_command(sys.executable, '-c', program, 'demo', '--out', 'unused', check=False, cwd=ROOT)
    assert process.returncode == 1
    assert process.stderr.count('\n') == 1
    assert 'pip install onedl-mmsegmentation' in process.stderr


def test_check_stack_rejects_conflicting_distributions(monkeypatch):
    monkeypatch.setattr(installation, 'get_stack_versions', lambda: {'mmengine': '1', 'onedl-mmengine': '1'})
    with pytest.raises(
        ImportError, match='overwrite each other. Run: .* -m pip uninstall -y mmengine onedl-mmengine &&'
    ):
        installation.check_stack()


@pytest.mark.parametrize(
    'module, error, message',
    [
        ('mmseg.models', ModuleNotFoundError(name='mmcv._ext'), 'mmcv-lite is not'),
        ('mmseg.models', ModuleNotFoundError(name='ftfy'), 'pip install ftfy regex'),
        ('cv2', ImportError('libGL.so.1: cannot open shared object file'), 'libGL.*python-headless'),
    ],
)
def test_check_stack_explains_import_error(module, error, message, monkeypatch):
    def import_module(name):
        if name == module:
            raise error

    monkeypatch.setattr(installation, 'import_module', import_module)
    with pytest.raises(ImportError, match=message):
        installation.check_stack()


@pytest.mark.parametrize(
    'has_pip, installed, command',
    [
        (True, {}, '"/my env/python" -m pip install --force-reinstall --no-deps opencv-python-headless'),
        (
            False,
            {'opencv-contrib-python-headless': '5.1'},
            'uv pip install --force-reinstall --no-deps opencv-contrib-python-headless==5.1 --python "/my env/python"',
        ),
    ],
)
def test_check_stack_suggests_opencv_repair_with_available_installer(has_pip, installed, command, monkeypatch):
    def import_module(name):
        raise ImportError('libGL.so.1:\nnot found')

    monkeypatch.setattr(installation, 'import_module', import_module)
    monkeypatch.setattr(installation, 'get_installed_versions', lambda *names: installed)
    monkeypatch.setattr(sys, 'executable', '/my env/python')
    if not has_pip:
        monkeypatch.setitem(sys.modules, 'pip', None)
    with pytest.raises(ImportError) as exception_info:
        installation.check_stack()
    assert str(exception_info.value) == f'OpenCV does not load (libGL.so.1: not found). Run: {command}'


def run_check_gpu(tmp_path, has_cuda, pytest_status=0):
    """Run ``make check-gpu`` with stubs for torch, pytest and the benchmark, which print how they were called."""
    (tmp_path / 'torch.py').write_text(f'class cuda:\n    is_available = lambda: {has_cuda}\n')
    (tmp_path / 'pytest.py').write_text(
        f"import sys\nif __name__ == '__main__':\n    print(sys.argv[-1])\n    sys.exit({pytest_status})\n"
    )
    (tmp_path / 'benchmarks').mkdir()
    (tmp_path / 'benchmarks/gpu.py').write_text("import os\nprint('offline', os.environ['HF_HUB_OFFLINE'])\n")
    make = 'make', '--silent', '--file', ROOT / 'Makefile', 'check-gpu', f'GPU_PYTHON={sys.executable}'
    return run_command(*make, check=False, cwd=tmp_path, env=dict(MAKEFLAGS='', HF_HUB_OFFLINE='0'))


def test_check_gpu_prints_one_line_error_without_cuda(tmp_path):
    process = run_check_gpu(tmp_path, has_cuda=False)
    assert process.returncode
    assert not process.stdout
    assert process.stderr.count('\n') == 1
    assert 'no CUDA device' in process.stderr


@pytest.mark.parametrize('pytest_status, benchmark', [(0, ['offline 1']), (1, [])])
def test_check_gpu_runs_benchmark_offline_only_if_tests_pass(pytest_status, benchmark, tmp_path):
    process = run_check_gpu(tmp_path, has_cuda=True, pytest_status=pytest_status)
    assert process.stdout.splitlines() == ['tests/devices/test_cuda.py', *benchmark]
    assert bool(process.returncode) == bool(pytest_status)
