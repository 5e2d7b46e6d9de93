"""The entry point of ``mmseg-osuda``.

Importing ``mmseg_osuda`` loads torch and MMSeg, which takes seconds and fails if MMSeg is missing.
Running ``cli.py`` by its path makes ``--help`` return immediately, and reports that failure in one line.
"""

import runpy
from importlib.util import find_spec
from pathlib import Path


def main() -> None:
    package = find_spec('mmseg_osuda')
    assert package is not None
    assert package.origin is not None
    runpy.run_path(str(Path(package.origin).with_name('cli.py')), run_name='__main__')
