_base_ = '../source_only/deeplabv2_r101_gta5.py'

model = dict(_delete_=True, type='SelfTrainingAdapter', segmentor=_base_.model, student_init='imagenet')
train_dataloader = dict(
    dataset=dict(
        _delete_=True,
        type='PseudoLabelDataset',
        images=dict(type='RawCityscapesDataset', data_root='data/cityscapes'),
        load_pipeline=_base_.test_pipeline,
    )
)
load_from = 'checkpoints/gta5/model.pth'
