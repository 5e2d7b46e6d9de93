# For tools/test.py: Eq. 1 alone.
_base_ = '../source_only/deeplabv2_r101_scenenet.py'

default_hooks = dict(
    norm_update=dict(type='NormStatUpdateHook', images=dict(type='SUNRGBDDataset', data_root='data/sunrgbd'))
)
