_base_ = [
    '../../_base_/default_runtime.py',
    '../../_base_/models/deeplabv2_r101.py',
    '../../_base_/datasets/gta5.py',
    '../../_base_/datasets/cityscapes_val.py',
    '../../_base_/schedules/deeplabv2_150k.py',
]
