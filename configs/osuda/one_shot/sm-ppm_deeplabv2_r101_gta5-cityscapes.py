_base_ = [
    '../../_base_/default_runtime.py',
    '../../_base_/models/deeplabv2_r101.py',
    '../../_base_/datasets/gta5.py',
    '../../_base_/datasets/cityscapes_val.py',
    '../../_base_/schedules/one_shot_500.py',
]

model = dict(
    _delete_=True,
    type='OneShotAdapter',
    segmentor=_base_.model,
    target='data/cityscapes/leftImg8bit/train/aachen/aachen_000000_000019_leftImg8bit.png',
)
load_from = 'checkpoints/gta5/model.pth'
