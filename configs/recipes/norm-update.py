# The source-free paper's Eq. 1 alone. The hook runs before the training loop, which has no iteration,
# so there is no `schedule`.
_base_ = '../_base_/default_runtime.py'

method = dict(uses_source=False, uses_teachers=False)
default_hooks = dict(norm_update=dict(type='NormStatUpdateHook', prior=0.0))
train_cfg = dict(type='IterBasedTrainLoop', max_iters=0)
# The Runner builds no training loop without these two.
train_dataloader = dict(batch_size=1, num_workers=0, sampler=dict(type='InfiniteSampler'))
optim_wrapper = dict(type='OptimWrapper', optimizer=dict(type='SGD', lr=0.0))
env_cfg = dict(cudnn_benchmark=False)
