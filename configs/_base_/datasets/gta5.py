# The size is the papers'. As in the AdaptSegNet family's code, Pillow resizes: images bicubic, labels nearest.
train_dataloader = dict(
    batch_size=1,
    num_workers=4,
    sampler=dict(type='InfiniteSampler', shuffle=True),
    dataset=dict(
        type='GTA5Dataset',
        data_root='data/gta5',
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='LoadAnnotations'),
            dict(type='Resize', scale=(1280, 760), backend='pillow', interpolation='bicubic'),
            dict(type='PackSegInputs'),
        ],
    ),
)
