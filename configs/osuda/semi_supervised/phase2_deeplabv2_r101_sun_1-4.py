_base_ = 'phase2_deeplabv2_r101_sun_1-8.py'

train_dataloader = dict(dataset=dict(images=dict(fraction=1 / 4)))
load_from = 'work_dirs/phase1_deeplabv2_r101_sun_1-4/iter_150000.pth'
