_base_ = 'dacs_deeplabv2_r18_streets.py'

model = dict(masking=dict(ratio=0.7))
train_dataloader = dict(dataset=dict(rare_class_sampling=dict(temperature=0.01)))
