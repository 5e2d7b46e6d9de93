# For tools/test.py: Eq. 1 alone.
_base_ = '../source_only/deeplabv2_r18_streets.py'

default_hooks = dict(norm_update=dict(type='NormStatUpdateHook', prior=0.0, images='data/streets/dusk/images/train'))
