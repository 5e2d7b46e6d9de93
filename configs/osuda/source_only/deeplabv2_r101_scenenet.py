_base_ = [
    '../../_base_/default_runtime.py',
    '../../_base_/models/deeplabv2_r101.py',
    '../../_base_/datasets/scenenet.py',
    '../../_base_/datasets/sun_test.py',
    '../../_base_/schedules/deeplabv2_150k.py',
]

model = dict(decode_head=dict(num_classes=13))
