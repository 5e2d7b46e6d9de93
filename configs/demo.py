# The demo's source model: a quarter-width DeepLabV2, trained from scratch. The demo fills in its data.
_base_ = ['_base_/default_runtime.py', '_base_/models/deeplabv2_r18.py']

model = dict(
    backbone=dict(stem_channels=16, base_channels=16, init_cfg=None),
    decode_head=dict(in_channels=128, dilations=(1, 3), num_classes=5),
)
test_pipeline = [dict(type='LoadImageFromFile'), dict(type='PackSegInputs')]
train_dataloader = dict(
    batch_size=4,
    sampler=dict(type='InfiniteSampler'),
    dataset=dict(
        type='BaseSegDataset',
        data_prefix=dict(img_path='images', seg_map_path='labels'),
        img_suffix='.png',
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='LoadAnnotations'),
            dict(type='RandomFlip', prob=0.5),
            dict(type='PackSegInputs'),
        ],
    ),
)
optim_wrapper = dict(type='AmpOptimWrapper', optimizer=dict(type='AdamW', lr=3e-3))
param_scheduler = [dict(type='PolyLR', power=0.9, by_epoch=False)]
default_hooks = dict(progress=dict(type='ProgressHook', phase='Training the day model'))
train_cfg = dict(type='IterBasedTrainLoop', max_iters=400)
