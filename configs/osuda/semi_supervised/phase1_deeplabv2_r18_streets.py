_base_ = '../source_only/deeplabv2_r18_streets.py'

train_dataloader = dict(
    dataset=dict(
        _delete_=True,
        type='SeededSplit',
        dataset=_base_.train_dataloader.dataset,
        fraction=1 / 8,
        seed=0,
        part='labelled',
    )
)
