"""``mmseg-osuda configs``."""

import shutil
from pathlib import Path

from ..io.config_files import get_shipped_configs_directory
from ..utils.files import lock_output_directory


def configs(out: str | Path) -> list[Path]:
    """Copy the shipped ``configs`` and ``tools`` directories into the new directory ``out``, and return the copies."""
    output_directory, ignored = Path(out).expanduser().absolute(), shutil.ignore_patterns('__pycache__')
    with lock_output_directory(output_directory):
        return [
            shutil.copytree(get_shipped_configs_directory().with_name(name), output_directory / name, ignore=ignored)
            for name in ('configs', 'tools')
        ]
