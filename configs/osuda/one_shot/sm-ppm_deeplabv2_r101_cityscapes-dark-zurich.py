_base_ = [
    '../../_base_/default_runtime.py',
    '../../_base_/models/sm-ppm_r101.py',
    '../../_base_/datasets/cityscapes.py',
    '../../_base_/datasets/dark_zurich_val.py',
    '../../_base_/schedules/one_shot_500.py',
]

# The paper does not name its four night images. `indices` picks one by its place in name order.
model = dict(target=dict(type='RawDarkZurichDataset', data_root='data/dark_zurich', indices=[0]))
load_from = 'checkpoints/cityscapes/model.pth'
