# DACS. Without source data, it is a mean teacher with ClassMix between target crops.
_base_ = '../_base_/recipes/baseline.py'

method = dict(step_cost=7)
model = dict(type='MeanTeacherAdapter')
train_dataloader = dict(dataset=dict(type='DomainPairDataset'))
