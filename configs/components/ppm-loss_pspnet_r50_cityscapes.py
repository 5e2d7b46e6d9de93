# SM-PPM Eq. 3-15: style mixing, and a loss that is weighted by the same target image's prototypes.
_base_ = ['../_base_/plugin.py', 'mmseg::pspnet/pspnet_r50-d8_4xb2-40k_cityscapes-512x1024.py']

model = dict(
    pretrained=None,
    backbone=dict(type='StyleMixResNet', deep_stem=True, target='data/target.png'),
    decode_head=dict(loss_decode=dict(_delete_=True, type='PPMWeightedCrossEntropyLoss')),
)
optim_wrapper = dict(optimizer=dict(lr=7.5e-5))
param_scheduler = None
train_cfg = dict(max_iters=500, val_interval=500)
load_from = 'checkpoints/pspnet_r50_cityscapes.pth'
