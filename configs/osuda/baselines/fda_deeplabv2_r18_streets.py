# Fine-tunes the model in load_from on source images with the target's low frequencies.
_base_ = [
    '../../_base_/default_runtime.py',
    '../../_base_/models/deeplabv2_r18.py',
    '../../_base_/datasets/streets.py',
    '../../_base_/schedules/adamw_fine_tune.py',
]

model = dict(_delete_=True, type='SupervisedAdapter', segmentor=_base_.model)
pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations'),
    _base_.resize,
    dict(type='FourierDomainAdaptation', target='data/streets/dusk/images/train', beta=0.01),
    dict(type='PackSegInputs'),
]
train_dataloader = dict(batch_size=2, dataset=dict(pipeline=pipeline))
