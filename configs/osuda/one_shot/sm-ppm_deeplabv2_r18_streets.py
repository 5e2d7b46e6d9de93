_base_ = [
    '../../_base_/default_runtime.py',
    '../../_base_/models/deeplabv2_r18.py',
    '../../_base_/datasets/streets.py',
    '../../_base_/schedules/one_shot_500.py',
]

model = dict(
    _delete_=True,
    type='OneShotAdapter',
    segmentor=_base_.model,
    target=None,
    target_pipeline=_base_.test_pipeline,
)
