# List this file, or default_runtime.py, first in `_base_`. MMEngine resolves bases before
# `custom_imports`, and a later 'mmseg::...' base needs the look-up that this line repairs.
__import__('mmseg_osuda').compat.find_mmseg_configs()

custom_imports = dict(imports=['mmseg_osuda'])
