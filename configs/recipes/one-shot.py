_base_ = '../_base_/recipes/default.py'

method = dict(uses_source=True, uses_teachers=False, max_image_count=16)
# One image's class frequencies are unreliable, so only the classes that it nearly lacks are upweighted.
model = dict(class_balance=0.5, balance_below=0.05)
train_dataloader = dict(dataset=dict(labelled_share=0.6, paste_labelled=True))
