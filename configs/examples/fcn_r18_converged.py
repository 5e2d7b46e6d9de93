# The fields' FCN, trained to convergence with MMSeg's usual augmentation. An under-trained model gains from almost any
# further training, so it hides the harm that adaptation can do. The protocol sets the classes.
_base_ = 'fcn_r18_fields.py'

crop_size = (128, 128)
train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='LoadAnnotations'),
            dict(type='RandomResize', scale=(256, 256), ratio_range=(0.5, 2.0), keep_ratio=True),
            dict(type='RandomCrop', crop_size=crop_size, cat_max_ratio=0.75),
            dict(type='RandomFlip', prob=0.5),
            dict(type='PhotoMetricDistortion'),
            dict(type='PackSegInputs'),
        ]
    )
)
train_cfg = dict(max_iters=3000, val_interval=3000)
