_base_ = '../source_free/self-training_deeplabv2_r18_streets.py'

model = dict(
    sources=[
        dict(model=_base_.model.segmentor, checkpoint='checkpoints/deeplabv2_r18_day.pth'),
        dict(model=_base_.model.segmentor, checkpoint='checkpoints/deeplabv2_r18_sim.pth'),
    ]
)
