_base_ = '../_base_/recipes/default.py'

method = dict(uses_source=True, uses_teachers=False)
# Pseudo-labels refined with source data are far more accurate than the student, which needs longer to fit them.
schedule = dict(least_crops=1200, least=200)
train_dataloader = dict(dataset=dict(labelled_share=0.25))
