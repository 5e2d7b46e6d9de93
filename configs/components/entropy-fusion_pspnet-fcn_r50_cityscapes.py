# For tools/test.py, with `none` as the checkpoint: source-free Eq. 10 over a PSPNet and an FCN.
_base_ = ['../_base_/plugin.py', 'mmseg::pspnet/pspnet_r50-d8_4xb2-40k_cityscapes-512x1024.py']

model = dict(
    decode_head=dict(
        _delete_=True,
        type='EntropyFusionHead',
        sources=[
            dict(model=_base_.model, checkpoint='checkpoints/pspnet_r50_cityscapes.pth'),
            dict(model='checkpoints/fcn_r50_cityscapes.py', checkpoint='checkpoints/fcn_r50_cityscapes.pth'),
        ],
    )
)
