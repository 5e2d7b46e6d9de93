"""MMSeg's PSPNet config with one component added, with fewer channels and the generated scenes as its data."""

from copy import deepcopy
from functools import cache
from uuid import uuid4

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner
from stock_models import iterate_dicts, read_stock_config, shrink_sizes
from support import META, make_dataset_config, save_random_checkpoint

PSPNET = 'pspnet/pspnet_r50-d8_4xb2-40k_cityscapes-512x1024'
STYLE_MIX = dict(type='StyleMixResNet', deep_stem=True)
PPM_LOSS = dict(_delete_=True, type='PPMWeightedCrossEntropyLoss')
_read_shipped_config = cache(read_stock_config)


def narrow_config(config, data, work_dir):
    """Change only sizes, paths and the step count. Training uses the day scenes, and testing the night scenes."""
    config = Config(deepcopy(config.to_dict()))
    for node in iterate_dicts(config._cfg_dict):
        shrink_sizes(node, len(META['classes']))
        if 'backbone' in node:
            node['backbone'].update(depth=18, stem_channels=4, base_channels=4)
            node['pretrained'] = None
        if 'Head' in str(node.get('type')) and isinstance(node.get('in_channels'), int):
            node['in_channels'] = 4 << node['in_index']
    for split, domain in dict(train='day', val='night', test='night').items():
        loader = config[f'{split}_dataloader']
        dataset = make_dataset_config(data / domain, loader.dataset.pipeline)
        loader.num_workers, loader.persistent_workers, loader.dataset = 0, False, dataset
    config.train_cfg.max_iters = 2
    config.work_dir, config.randomness = str(work_dir), dict(seed=0)
    config.experiment_name = config.visualizer.name = uuid4().hex
    return config


def build_config(data, work_dir, changes=(), base=PSPNET):
    config = narrow_config(_read_shipped_config(base), data, work_dir)
    config.merge_from_dict(dict(deepcopy(dict(changes)), custom_imports=dict(imports=['mmseg_osuda'])))
    return config


def save_source(data, directory, changes=(), base=PSPNET):
    """Save a checkpoint of the stock model with random weights and norm statistics."""
    return save_random_checkpoint(directory / f'{uuid4().hex}.pth', build_config(data, directory, changes, base).model)


def get_target_path(data):
    return str(data / 'night' / 'images' / '000.png')


class LossRecorder(Hook):
    def __init__(self):
        self.losses = []

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.losses.append({name: value.item() for name, value in outputs.items()})


def record_losses(config):
    """Train, and return each step's named losses."""
    runner = Runner.from_cfg(config)
    runner.register_hook(recorder := LossRecorder())
    runner.train()
    return recorder.losses


def read_log(runner):
    with open(runner.logger.log_file, encoding='utf-8') as file:
        return file.read()
