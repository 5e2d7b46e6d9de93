"""Checks that exactly one working MMSeg stack is installed. Imports only the standard library."""

import sys
from importlib import import_module, metadata, util

_FORK_DISTRIBUTIONS = 'onedl-mmsegmentation onedl-mmengine onedl-mmcv'
_HEADLESS_OPENCV = 'opencv-contrib-python-headless', 'opencv-python-headless'

# Distributions that install the same import package, and so overwrite each other.
_CONFLICTING_DISTRIBUTIONS = {
    'mmseg': ('mmsegmentation', 'onedl-mmsegmentation'),
    'mmengine': ('mmengine', 'mmengine-lite', 'onedl-mmengine'),
    'mmcv': ('mmcv', 'mmcv-lite', 'onedl-mmcv'),
}


def get_installed_versions(*names: str) -> dict[str, str]:
    """Return the version of each distribution in ``names`` that is installed."""
    return {name: dist.version for name in names for dist in metadata.distributions(name=name)}


def get_stack_versions() -> dict[str, str]:
    """Return the versions of the installed MMSeg, MMEngine and MMCV distributions."""
    return get_installed_versions(*(name for names in _CONFLICTING_DISTRIBUTIONS.values() for name in names))


def format_pip_command(action: str, arguments: str) -> str:
    """Return the ``pip <action>`` command line for this interpreter, or the uv equivalent if pip is absent."""
    python = f'"{sys.executable}"' if ' ' in sys.executable else sys.executable
    if util.find_spec('pip') is None:
        return f'uv pip {action} {arguments} --python {python}'
    return f'{python} -m pip {action}{" -y" if action == "uninstall" else ""} {arguments}'


def _format_opencv_repair_command() -> str:
    """All OpenCV distributions install the same files, so the last one takes effect. --no-deps preserves numpy."""
    installed = (f'{name}=={version}' for name, version in get_installed_versions(*_HEADLESS_OPENCV).items())
    return format_pip_command('install', f'--force-reinstall --no-deps {next(installed, "opencv-python-headless")}')


def check_stack() -> None:
    """Raise a one-line ImportError, with the command to run, unless MMSeg is usable."""
    versions = get_stack_versions()
    reinstall = format_pip_command('install', _FORK_DISTRIBUTIONS)
    if versions:
        reinstall = f'{format_pip_command("uninstall", " ".join(versions))} && {reinstall}'
    for package, distributions in _CONFLICTING_DISTRIBUTIONS.items():
        conflicting = [name for name in distributions if name in versions]
        if len(conflicting) > 1:
            raise ImportError(f'{" and ".join(conflicting)} overwrite each other. Run: {reinstall}')
        if util.find_spec(package) is None:
            raise ImportError(f'MMSegmentation is required, but {package} is not installed. Run: {reinstall}')
    try:
        import_module('cv2')
    except ImportError as error:
        reason = ' '.join(str(error).split())
        raise ImportError(f'OpenCV does not load ({reason}). Run: {_format_opencv_repair_command()}') from None
    try:
        import_module('mmseg.models')
    except ModuleNotFoundError as error:
        if error.name == 'mmcv._ext':
            raise ImportError(
                f'Upstream MMSegmentation needs a compiled mmcv, which mmcv-lite is not. Run: {reinstall}'
            ) from None
        if error.name in ('ftfy', 'regex'):
            install = format_pip_command('install', 'ftfy regex')
            raise ImportError(f'MMSegmentation imports ftfy and regex. Run: {install}') from None
        raise
