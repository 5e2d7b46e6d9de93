_base_ = '../source_free/self-training_deeplabv2_r101_gta5-cityscapes.py'

# `model` may also be the path of a config, such as the one that `mmseg-osuda convert` writes.
model = dict(
    sources=[
        dict(model=_base_.model.segmentor, checkpoint='checkpoints/gta5/model.pth'),
        dict(model=_base_.model.segmentor, checkpoint='checkpoints/synthia/model.pth'),
    ]
)
load_from = None
