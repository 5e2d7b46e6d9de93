# The source-free paper's method, fine-tuning the source model.
_base_ = ['../_base_/recipes/common.py', '../_base_/schedules/fine_tune_300.py']

method = dict(uses_source=False, uses_teachers=None, step_cost=6)
schedule = dict(per_image=4, least=300, most=20_000)
model = dict(type='SelfTrainingAdapter', student_init='source')
train_dataloader = dict(dataset=dict(type='PseudoLabelDataset'))
