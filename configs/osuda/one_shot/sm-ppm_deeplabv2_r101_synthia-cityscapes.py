_base_ = [
    '../../_base_/default_runtime.py',
    '../../_base_/models/sm-ppm_r101.py',
    '../../_base_/datasets/synthia.py',
    '../../_base_/datasets/cityscapes_val.py',
    '../../_base_/schedules/one_shot_500.py',
]

model = dict(target='data/cityscapes/leftImg8bit/train/aachen/aachen_000000_000019_leftImg8bit.png')
load_from = 'checkpoints/synthia/model.pth'
