"""MMSeg's own test.py, with this plugin registered. ``--help`` lists its arguments."""

import runpy

from mmseg_osuda.compat import find_mmseg_configs, mmseg_tools

if __name__ == '__main__':
    find_mmseg_configs()
    runpy.run_path(str(mmseg_tools() / 'test.py'), run_name='__main__')
