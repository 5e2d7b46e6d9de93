_base_ = [
    '../../_base_/default_runtime.py',
    '../../_base_/models/deeplabv2_r18.py',
    '../../_base_/datasets/streets.py',
]

crop_size = (176, 240)
model = dict(data_preprocessor=dict(size=crop_size, size_divisor=None))
train_dataloader = dict(
    batch_size=4,
    dataset=dict(
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='LoadAnnotations'),
            dict(type='RandomResize', scale=(320, 180), ratio_range=(1.0, 1.5), keep_ratio=True),
            dict(type='RandomCrop', crop_size=crop_size),
            dict(type='RandomFlip', prob=0.5),
            dict(type='PackSegInputs'),
        ]
    ),
)
optim_wrapper = dict(type='AmpOptimWrapper', optimizer=dict(type='AdamW', lr=4e-4, weight_decay=0.01))
param_scheduler = [dict(type='PolyLR', power=0.9, by_epoch=False)]
train_cfg = dict(type='IterBasedTrainLoop', max_iters=1200, val_interval=1200)
