# Predicts at SceneNet's size, and scores at the labels' own.
_base_ = 'cityscapes_val.py'

_base_.test_pipeline[1].scale = (320, 240)
val_dataloader = test_dataloader = dict(
    dataset=dict(type='SUNRGBDDataset', data_root='data/sunrgbd', split='test', pipeline=_base_.test_pipeline)
)
# The source-free paper does not list its groups. Only this split gives its Table 2 from its Table 8.
val_evaluator = test_evaluator = dict(
    means=dict(
        _delete_=True,
        mIoU_stuff=['ceiling', 'floor', 'furniture', 'objects', 'table', 'wall'],
        mIoU_things=['bed', 'books', 'chair', 'picture', 'sofa', 'tv', 'window'],
    )
)
