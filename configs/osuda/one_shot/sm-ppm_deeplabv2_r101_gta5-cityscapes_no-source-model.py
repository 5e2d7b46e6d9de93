# Fig. 8: from ImageNet weights, on the source-only schedule.
_base_ = [
    '../../_base_/default_runtime.py',
    '../../_base_/models/sm-ppm_r101.py',
    '../../_base_/datasets/gta5_1280x720.py',
    '../../_base_/datasets/cityscapes_val.py',
    '../../_base_/schedules/deeplabv2_150k.py',
]

model = dict(target='data/cityscapes/leftImg8bit/train/aachen/aachen_000000_000019_leftImg8bit.png', from_source=False)
