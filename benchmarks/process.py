"""Times a command in a fresh process."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
# getrusage is unsuitable: a child inherits its parent's peak.
PRINT_PEAK_MEMORY = """
import re, sys
print(int(re.findall(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[0]) * 1024 // 10**6, 'MB', file=sys.stderr)
"""
CLI_SCRIPT = f"""
import mmseg_osuda_launcher
try:
    mmseg_osuda_launcher.main()
except SystemExit as error:
    assert not error.code
{PRINT_PEAK_MEMORY}
"""


class Timing(NamedTuple):
    """A phase lasts from the end of the previous one to its own end.

    Args:
        phases: The seconds of each phase.
        intervals: Each phase's name, with its start and end by `time.perf_counter`. A name may occur repeatedly.
    """

    seconds: float
    megabytes: int
    phases: dict[str, float]
    intervals: list[tuple[str, float, float]]
    output: str


def time_script(
    title: str, script: str, *arguments: object, checkout: Path = ROOT, cache: Path | None = None, thread_count: int = 0
) -> Timing:
    """Run ``script`` with the package in ``checkout``, and print its timing. ``cache`` defaults to a new directory."""
    command, phases = [sys.executable, '-c', script, *map(str, arguments)], dict[str, float]()
    with tempfile.TemporaryDirectory() as empty_cache, tempfile.TemporaryFile('w+') as output:
        path = os.pathsep.join(filter(None, [str(checkout), os.environ.get('PYTHONPATH')]))
        env = dict(os.environ, OSUDA_CACHE=str(cache or empty_cache), PYTHONPATH=path)
        env.update(dict(OMP_NUM_THREADS=str(thread_count)) if thread_count else {})
        intervals = []
        start = phase_start = time.perf_counter()
        with subprocess.Popen(
            command, cwd=checkout, env=env, stdout=output, stderr=subprocess.PIPE, text=True
        ) as process:
            lines = []
            for line in process.stderr or ():
                lines.append(line)
                if line.endswith((', done\n', ' MB\n')) or not phases and 'image(s) in' in line:
                    name = line.partition(':')[0] if ', done' in line else 'The rest' if phases else 'Start-up'
                    phases[name] = phases.get(name, 0) + time.perf_counter() - phase_start
                    intervals.append((name, phase_start, phase_start := time.perf_counter()))
        if process.returncode:
            sys.exit(f'{title} failed:\n{"".join(lines[-20:])}')
        output.seek(0)
        megabytes = next(int(line.split()[0]) for line in reversed(lines) if line.endswith(' MB\n'))
        timing = Timing(phase_start - start, megabytes, phases, intervals, ''.join(lines) + output.read())
    parts = ', '.join(f'{name} {seconds:.1f}' for name, seconds in phases.items())
    print(f'  {title:<34}{timing.seconds:7.1f} s {megabytes:6} MB   {parts}', flush=True)
    return timing
