_base_ = '../source_only/deeplabv2_r101_scenenet.py'

model = dict(
    _delete_=True,
    type='SelfTrainingAdapter',
    segmentor=_base_.model,
    student_init='imagenet',
    transforms=dict(block_size=32, block_share=0.1, reference_size=None),
)
train_dataloader = dict(
    dataset=dict(
        _delete_=True,
        type='PseudoLabelDataset',
        images=dict(type='SUNRGBDDataset', data_root='data/sunrgbd'),
        load_pipeline=_base_.test_pipeline,
    )
)
load_from = 'checkpoints/scenenet/model.pth'
