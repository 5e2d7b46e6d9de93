# For tools/test.py, with `none` as the checkpoint: the norm-updated sources, fused.
_base_ = '../source_free/norm-update_deeplabv2_r18_streets.py'

model = dict(
    _delete_=True,
    type='EncoderDecoder',
    data_preprocessor=dict(type='SegDataPreProcessor'),
    backbone=dict(type='PassThroughBackbone'),
    decode_head=dict(
        type='EntropyFusionHead',
        classes=_base_.metainfo.classes,
        sources=[
            dict(model=_base_.model, checkpoint='checkpoints/deeplabv2_r18_day.pth'),
            dict(model=_base_.model, checkpoint='checkpoints/deeplabv2_r18_sim.pth'),
        ],
    ),
    test_cfg=dict(mode='whole'),
)
