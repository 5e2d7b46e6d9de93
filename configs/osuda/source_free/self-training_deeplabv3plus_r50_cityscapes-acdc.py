# A stock MMSeg model, fine-tuned.
_base_ = ['../../_base_/plugin.py', 'mmseg::deeplabv3plus/deeplabv3plus_r50-d8_4xb2-40k_cityscapes-512x1024.py']

__acdc = dict(type='ACDCDataset', data_root='data/acdc')
model = dict(_delete_=True, type='SelfTrainingAdapter', segmentor=_base_.model, student_init='source')
train_dataloader = dict(
    dataset=dict(
        _delete_=True,
        type='PseudoLabelDataset',
        images=__acdc,
        load_pipeline=_base_.test_pipeline,
        pipeline=[dict(type='RandomCrop', crop_size=_base_.crop_size), dict(type='PackSegInputs')],
    )
)
val_dataloader = test_dataloader = dict(dataset=dict(__acdc, split='val'))
optim_wrapper = dict(type='AmpOptimWrapper', optimizer=dict(lr=2.5e-5))
param_scheduler = [dict(type='PolyLR', power=0.9, by_epoch=False)]
train_cfg = dict(max_iters=8000)
load_from = 'checkpoints/deeplabv3plus_r50_cityscapes.pth'
