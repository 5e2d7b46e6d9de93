# DACS, from the model in load_from. For no source data, set train_dataloader.dataset.labelled=None.
_base_ = [
    '../../_base_/default_runtime.py',
    '../../_base_/models/deeplabv2_r18.py',
    '../../_base_/datasets/streets.py',
    '../../_base_/schedules/adamw_fine_tune.py',
]

model = dict(_delete_=True, type='MeanTeacherAdapter', segmentor=_base_.model)
train_dataloader = dict(
    batch_size=2,
    dataset=dict(
        _delete_=True,
        type='DomainPairDataset',
        labelled=_base_.train_dataloader.dataset,
        images='data/streets/dusk/images/train',
        load_pipeline=_base_.test_pipeline,
        metainfo=_base_.metainfo,
    ),
)
