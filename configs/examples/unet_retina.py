# MMSeg's UNet for DRIVE, narrowed, for the retina data of docs/results.md.
_base_ = ['../_base_/plugin.py', 'mmseg::unet/unet-s5-d16_fcn_4xb4-40k_drive-64x64.py']

runner_type = 'AdaptationRunner'  # For mixed precision on a CPU.
model = dict(
    backbone=dict(base_channels=8),
    decode_head=dict(in_channels=8, channels=8),
    auxiliary_head=dict(in_channels=16, channels=8),
    test_cfg=dict(crop_size=(128, 128), stride=(112, 112)),
)
__folder = dict(type='BaseSegDataset', img_suffix='.jpg', metainfo=dict(classes=('background', 'vessel')))
train_dataloader = dict(
    batch_size=8,
    num_workers=0,
    persistent_workers=False,
    dataset=dict(
        __folder,
        _delete_=True,
        data_root='data/retina/drive',
        data_prefix=dict(img_path='images/train', seg_map_path='labels/train'),
        pipeline=[step for step in _base_.train_pipeline if step.type != 'RandomResize'],
    ),
)
val_dataloader = test_dataloader = dict(
    num_workers=0,
    persistent_workers=False,
    dataset=dict(
        __folder, data_root='data/retina/chase', data_prefix=dict(img_path='images/test', seg_map_path='labels/test')
    ),
)
val_evaluator = test_evaluator = dict(_delete_=True, type='ExactIoUMetric')
optim_wrapper = dict(_delete_=True, type='AmpOptimWrapper', optimizer=dict(type='AdamW', lr=3e-3))
param_scheduler = [dict(type='PolyLR', power=0.9, by_epoch=False)]
train_cfg = dict(max_iters=800, val_interval=800)
randomness = dict(seed=0)
