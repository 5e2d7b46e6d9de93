# DAFormer's DeepLabV2.
_base_ = 'deeplabv2_r101.py'

model = dict(
    data_preprocessor=dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], bgr_to_rgb=True),
    backbone=dict(
        style='pytorch',
        deep_stem=True,
        ceil_mode=False,
        contract_dilation=True,
        norm_cfg=dict(requires_grad=True),
        init_cfg=dict(checkpoint='open-mmlab://resnet101_v1c'),
    ),
    decode_head=dict(dilations=(6, 12, 18, 24), align_corners=False),
)
