# For tools/test.py: source-free Eq. 1. The model that is scored is saved as WORK_DIR/norm_updated.pth.
_base_ = ['../_base_/plugin.py', 'mmseg::pspnet/pspnet_r50-d8_4xb2-40k_cityscapes-512x1024.py']

custom_hooks = [dict(type='NormStatUpdateHook', images='data/target')]
