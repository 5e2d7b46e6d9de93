_base_ = '../source_only/deeplabv2_r101_scenenet.py'

__split = dict(type='SeededSplit', fraction=1 / 8, seed=0, part='labelled')
train_dataloader = dict(
    dataset=dict(
        __split,
        _delete_=True,
        dataset=dict(_base_.train_dataloader.dataset, type='SUNRGBDDataset', data_root='data/sunrgbd'),
    )
)
