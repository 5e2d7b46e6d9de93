# CoTTA, as a training run over the target images.
_base_ = '../_base_/recipes/baseline.py'

method = dict(uses_source=False, step_cost=30)
model = dict(type='CoTTATrainingAdapter')
train_dataloader = dict(dataset=dict(type='UnlabelledDataset'))
optim_wrapper = dict(optimizer=dict(weight_decay=0.0))
