# Source-free Eq. 8, beside the head's cross-entropy.
_base_ = ['../_base_/plugin.py', 'mmseg::pspnet/pspnet_r50-d8_4xb2-40k_cityscapes-512x1024.py']

model = dict(
    pretrained=None,
    decode_head=dict(loss_decode=[dict(type='CrossEntropyLoss'), dict(type='TransformConsistencyLoss')]),
)
optim_wrapper = dict(optimizer=dict(lr=2.5e-5))
param_scheduler = None
train_cfg = dict(max_iters=500, val_interval=500)
load_from = 'checkpoints/pspnet_r50_cityscapes.pth'
