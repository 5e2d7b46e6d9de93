# The same FCN for the other fields of docs/results.md, at the images' own size. The protocol sets the classes.
_base_ = 'fcn_r18_streets.py'

crop_size = (128, 128)
model = dict(
    data_preprocessor=dict(size=crop_size),
    decode_head=dict(
        # The second loss keeps a small foreground from being passed over.
        loss_decode=[dict(type='CrossEntropyLoss', avg_non_ignore=True), dict(type='LovaszLoss', reduction='none')]
    ),
)
test_pipeline = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations'), dict(type='PackSegInputs')]
train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='LoadAnnotations'),
            dict(type='RandomCrop', crop_size=crop_size, cat_max_ratio=0.99),
            dict(type='RandomFlip', prob=0.5),
            dict(type='PackSegInputs'),
        ]
    )
)
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
train_cfg = dict(max_iters=350, val_interval=350)
