# A stock FCN at stride 16 that trains in minutes on one CPU core, for the street data of docs/results.md.
_base_ = '../osuda/source_only/deeplabv2_r18_streets.py'

model = dict(
    backbone=dict(type='ResNet', strides=(1, 2, 2, 1), dilations=(1, 1, 1, 2)),
    decode_head=dict(
        _delete_=True,
        type='FCNHead',
        in_channels=[128, 512],
        in_index=[1, 3],
        input_transform='resize_concat',
        channels=64,
        num_convs=1,
        concat_input=False,
        num_classes=11,
        norm_cfg=dict(type='BN'),
        loss_decode=dict(type='CrossEntropyLoss', avg_non_ignore=True),
    ),
)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(decode_head=dict(lr_mult=10))))
train_cfg = dict(max_iters=400, val_interval=400)
