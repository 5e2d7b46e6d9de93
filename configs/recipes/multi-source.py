_base_ = 'source-free.py'

method = dict(uses_source=None, uses_teachers=True)
train_dataloader = dict(dataset=dict(labelled_share=0.25))
