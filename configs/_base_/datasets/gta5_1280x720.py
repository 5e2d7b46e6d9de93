# GTA5 at the size that SM-PPM's code uses.
_base_ = 'gta5.py'

_base_.train_dataloader.dataset.pipeline[2].scale = (1280, 720)
