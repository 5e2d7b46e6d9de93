# A Semantic FPN of stock MMSeg parts, for the street data of docs/results.md.
_base_ = '../osuda/source_only/deeplabv2_r18_streets.py'

model = dict(
    backbone=dict(type='ResNet', strides=(1, 2, 2, 2), dilations=(1, 1, 1, 1), out_indices=(0, 1, 2, 3)),
    neck=dict(type='FPN', in_channels=[64, 128, 256, 512], out_channels=64, num_outs=4),
    decode_head=dict(
        _delete_=True,
        type='FPNHead',
        in_channels=[64] * 4,
        in_index=[0, 1, 2, 3],
        feature_strides=[4, 8, 16, 32],
        channels=64,
        num_classes=11,
        norm_cfg=dict(type='SyncBN'),
    ),
)
train_cfg = dict(max_iters=800, val_interval=800)
