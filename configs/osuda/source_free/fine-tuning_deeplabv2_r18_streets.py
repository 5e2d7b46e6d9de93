# Self-training that fine-tunes the model in load_from, with the optimizer of `adapt --method self-training`.
_base_ = [
    '../../_base_/default_runtime.py',
    '../../_base_/models/deeplabv2_r18.py',
    '../../_base_/datasets/streets.py',
    '../../_base_/schedules/fine_tune_300.py',
]

model = dict(_delete_=True, type='SelfTrainingAdapter', segmentor=_base_.model, student_init='source')
train_dataloader = dict(
    dataset=dict(
        _delete_=True,
        type='PseudoLabelDataset',
        images='data/streets/dusk/images/train',
        load_pipeline=_base_.test_pipeline,
        metainfo=_base_.metainfo,
    )
)
