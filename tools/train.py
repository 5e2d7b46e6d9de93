"""Runs MMSeg's train.py with this plugin registered. ``--help`` lists its arguments."""

from mmseg_osuda.compat import run_mmseg_tool

if __name__ == '__main__':
    run_mmseg_tool('train.py')
