# DACS with MIC's masked consistency and, given source data, DAFormer's rare class sampling.
_base_ = 'dacs.py'

method = dict(step_cost=10)
model = dict(masking=dict())
train_dataloader = dict(dataset=dict(rare_class_sampling=dict()))
