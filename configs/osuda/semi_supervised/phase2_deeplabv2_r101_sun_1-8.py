# load_from is phase 1's checkpoint. Keep the fraction and the seed the same as there.
_base_ = '../source_free/self-training_deeplabv2_r101_scenenet-sun.py'

__split = dict(type='SeededSplit', fraction=1 / 8, seed=0, part='unlabelled')
train_dataloader = dict(
    dataset=dict(images=dict(__split, _delete_=True, dataset=_base_.train_dataloader.dataset.images))
)
load_from = 'work_dirs/phase1_deeplabv2_r101_sun_1-8/iter_150000.pth'
