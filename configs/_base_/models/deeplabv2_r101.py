# The papers' network, as the AdaptSegNet family defines it. SM-PPM's code sums only two of the four branches.
model = dict(
    type='EncoderDecoder',
    data_preprocessor=dict(
        type='SegDataPreProcessor', mean=[104.00698793, 116.66876762, 122.67891434], std=[1, 1, 1], size_divisor=1
    ),
    backbone=dict(
        type='DeepLabV2ResNet',
        depth=101,
        style='caffe',
        ceil_mode=True,
        strides=(1, 2, 1, 1),
        dilations=(1, 1, 2, 4),
        norm_cfg=dict(type='BN', requires_grad=False),
        init_cfg=dict(type='Pretrained', checkpoint='open-mmlab://detectron2/resnet101_caffe'),
    ),
    decode_head=dict(
        type='DeepLabV2Head',
        in_channels=2048,
        dilations=(6, 12),
        num_classes=19,
        align_corners=True,
        loss_decode=dict(type='CrossEntropyLoss', avg_non_ignore=True),
    ),
    test_cfg=dict(mode='whole'),
)
