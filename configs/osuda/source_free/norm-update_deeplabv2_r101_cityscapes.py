# For tools/test.py: Eq. 1 alone.
_base_ = '../source_only/deeplabv2_r101_gta5.py'

default_hooks = dict(
    norm_update=dict(type='NormStatUpdateHook', images=dict(type='RawCityscapesDataset', data_root='data/cityscapes'))
)
