_base_ = 'plugin.py'

runner_type = 'AdaptationRunner'
default_scope = 'mmseg'
env_cfg = dict(
    cudnn_benchmark=True,
    mp_cfg=dict(mp_start_method='fork', opencv_num_threads=0),
    # In seconds. Ranks can drift further apart while labelling than NCCL's 10 minutes.
    dist_cfg=dict(backend='nccl', timeout=6 * 3600),
)
visualizer = dict(type='SegLocalVisualizer', vis_backends=[dict(type='LocalVisBackend')], name='visualizer')
log_processor = dict(by_epoch=False)
default_hooks = dict(
    logger=dict(type='LoggerHook', interval=50, log_metric_by_epoch=False),
    checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=2000, max_keep_ckpts=2),
    visualization=dict(type='SegVisualizationHook'),
    strict_load=dict(type='StrictLoadHook'),
    norm_stats=dict(type='AverageNormStatsHook'),
)
tta_model = dict(type='SegTTAModel')
randomness = dict(seed=0)
load_from = None
resume = False
