# Predicts at 1024x512, and scores at the labels' own size. The filter is that of the AdaptSegNet family's code.
test_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(1024, 512), backend='pillow', interpolation='bicubic'),
    dict(type='LoadAnnotations'),
    dict(type='PackSegInputs'),
]
val_dataloader = test_dataloader = dict(
    batch_size=1,
    num_workers=4,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(type='RawCityscapesDataset', data_root='data/cityscapes', split='val', pipeline=test_pipeline),
)
__stuff = ['road', 'sidewalk', 'building', 'wall', 'fence', 'vegetation', 'terrain', 'sky']
__all = [
    'road', 'sidewalk', 'building', 'wall', 'fence', 'pole', 'traffic light', 'traffic sign', 'vegetation',
    'terrain', 'sky', 'person', 'rider', 'car', 'truck', 'bus', 'train', 'motorcycle', 'bicycle',
]  # fmt: skip
__in_synthia = [name for name in __all if name not in ('terrain', 'truck', 'train')]
val_evaluator = test_evaluator = dict(
    type='ExactIoUMetric',
    means=dict(
        mIoU_19=__all,
        mIoU_16=__in_synthia,
        mIoU_13=[name for name in __in_synthia if name not in ('wall', 'fence', 'pole')],
        mIoU_stuff=__stuff,
        mIoU_things=[name for name in __all if name not in __stuff],
    ),
)
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')
