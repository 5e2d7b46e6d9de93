# A stock MMSeg model, with its own data pipeline and optimizer.
_base_ = ['../../_base_/plugin.py', 'mmseg::segformer/segformer_mit-b0_8xb1-160k_cityscapes-1024x1024.py']

__night = dict(type='RawDarkZurichDataset', data_root='data/dark_zurich')
model = dict(
    _delete_=True,
    type='OneShotAdapter',
    segmentor=_base_.model,
    target=dict(__night, indices=[0]),
    target_pipeline=_base_.test_pipeline,
)
train_dataloader = dict(dataset=dict(type='RawCityscapesDataset'))
val_dataloader = test_dataloader = dict(dataset=dict(__night, split='val'))
optim_wrapper = dict(type='AmpOptimWrapper', optimizer=dict(lr=6e-6))
param_scheduler = None
train_cfg = dict(max_iters=500, val_interval=500)
load_from = 'checkpoints/segformer_mit-b0_cityscapes.pth'
