# The base of every recipe of `mmseg-osuda adapt` that trains. Each also sets `method`, `schedule` and the adapter.
# mmseg_osuda/recipes/recipe_settings.py has the keys of `method`, `schedule`, `augment`, `by_size` and `selection`.
_base_ = '../default_runtime.py'

augment = dict()  # Plain crops, as in the papers.
train_dataloader = dict(batch_size=1, num_workers='auto', sampler=dict(type='InfiniteSampler'))
# Images smaller than the crop give batches of many shapes, and cuDNN would tune its kernels for each.
env_cfg = dict(cudnn_benchmark=False)
default_hooks = dict(
    runtime_info=dict(type='RuntimeInfoHook'),
    timer=dict(type='IterTimerHook'),
    sampler_seed=dict(type='DistSamplerSeedHook'),
    param_scheduler=dict(type='ParamSchedulerHook'),
    adaptation=dict(type='AdaptationHook'),
    divergence=dict(type='DivergenceHook'),
    keep_memory=dict(type='KeepFreedMemoryHook'),
    progress=dict(type='ProgressHook'),
)
