# A new student, as in the paper, with the source model's optimizer, batch size and steps. load_from is its teacher.
_base_ = '../source_only/deeplabv2_r18_streets.py'

model = dict(_delete_=True, type='SelfTrainingAdapter', segmentor=_base_.model, student_init='imagenet')
train_dataloader = dict(
    dataset=dict(
        _delete_=True,
        type='PseudoLabelDataset',
        images='data/streets/dusk/images/train',
        load_pipeline=_base_.test_pipeline,
        metainfo=_base_.metainfo,
    )
)
