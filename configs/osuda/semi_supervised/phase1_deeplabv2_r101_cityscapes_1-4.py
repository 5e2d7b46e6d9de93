_base_ = 'phase1_deeplabv2_r101_cityscapes_1-8.py'

train_dataloader = dict(dataset=dict(fraction=1 / 4))
