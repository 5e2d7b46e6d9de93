"""Compatibility with upstream MMSeg and the OneDL fork. Importing this module patches neither."""

import inspect
import runpy
import sys
from contextlib import ExitStack
from importlib import util
from pathlib import Path

import mmseg
from mmengine.config import config as config_module
from mmengine.config.utils import MODULE2PACKAGE
from mmengine.runner import loops

from .utils.errors import InputError

# On resume, upstream MMEngine loads and discards every batch of the completed iterations.
RESUME_REPLAYS_BATCHES = 'range(self._iter)' in inspect.getsource(loops.IterBasedTrainLoop.run)


def get_mmseg_tools_directory() -> Path:
    """Return the directory of MMSeg's ``train.py``, in its wheel or in its source checkout."""
    package = Path(mmseg.__file__).parent
    wheel_directory = package / '.mim' / 'tools'
    return wheel_directory if wheel_directory.is_dir() else package.parent / 'tools'


def run_mmseg_tool(name: str) -> None:
    """Run MMSeg's script ``tools/<name>``. On `InputError`, print one line and exit with status 1."""
    find_mmseg_configs()
    try:
        runpy.run_path(str(get_mmseg_tools_directory() / name), run_name='__main__')
    except InputError as error:
        sys.exit(f'error: {error}')


def find_mmseg_configs() -> ExitStack:
    """Patch MMEngine to resolve ``_base_ = 'mmseg::...'`` by import name.

    MMEngine looks up the distribution name mmsegmentation, which the fork does not have,
    and upstream does so with ``pkg_resources``, which recent setuptools lacks.

    Returns:
        A context manager that reverts the patch on exit. If it is not used, the patch is permanent.
    """
    restore_stack = ExitStack()
    restore_stack.callback(MODULE2PACKAGE.update, mmseg=MODULE2PACKAGE['mmseg'])
    MODULE2PACKAGE['mmseg'] = 'mmseg'
    if util.find_spec('pkg_resources'):
        return restore_stack
    is_installed, get_installed_path = config_module.is_installed, config_module.get_installed_path
    restore_stack.callback(vars(config_module).update, is_installed=is_installed, get_installed_path=get_installed_path)
    config_module.is_installed = lambda package: package == 'mmseg' or is_installed(package)
    config_module.get_installed_path = lambda package: (
        str(Path(mmseg.__file__).parent) if package == 'mmseg' else get_installed_path(package)
    )
    return restore_stack
