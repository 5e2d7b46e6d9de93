_base_ = 'self-training_deeplabv2_r101_gta5-cityscapes.py'

load_from = 'checkpoints/synthia/model.pth'
