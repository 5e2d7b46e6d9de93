# Fine-tuning on source images with FDA's style transfer, without the paper's entropy loss and self-training.
_base_ = '../_base_/recipes/baseline.py'

method = dict(uses_source=True)
model = dict(type='SupervisedAdapter')
