"""MMSeg's shipped models with random weights, whose speed does not depend on training."""

from pathlib import Path

import cv2
import mmseg
import torch
from mmengine.registry import init_default_scope
from mmseg.utils import get_classes, get_palette

from mmseg_osuda.io.checkpoints.checkpoint_writer import save_inference_checkpoint
from mmseg_osuda.io.config_files import read_config, write_config
from mmseg_osuda.models.builder import build_segmentor
from mmseg_osuda.models.layers.logits import compute_image_logits
from mmseg_osuda.models.layers.norm_layers import find_statistics_layers, override_attributes

CONFIGS = dict(
    resnet='fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py',
    segformer='segformer/segformer_mit-b0_8xb1-160k_cityscapes-1024x1024.py',
)


@torch.no_grad()
def write_stock_model(name: str, image_path: Path, directory: Path) -> tuple[Path, Path]:
    """Return the config and checkpoint of a model that predicts at the size of ``image_path``.

    Its norm statistics are that image's, so that its masks have many classes and many near ties.
    """
    image = torch.from_numpy(cv2.imread(str(image_path))).movedim(2, 0)[None]
    config = read_config(Path(mmseg.__file__).parent / '.mim/configs' / CONFIGS[name])
    for pipeline in (config.test_pipeline, config.test_dataloader.dataset.pipeline):
        pipeline[1].scale = tuple(image.shape[:1:-1])
    init_default_scope('mmseg')
    torch.manual_seed(0)
    model = build_segmentor(config.model).eval()
    with override_attributes(find_statistics_layers(model), training=True, momentum=1.0):
        compute_image_logits(model, image)
    metainfo = dict(classes=get_classes('cityscapes'), palette=get_palette('cityscapes'))
    write_config(directory / f'{name}.py', config)
    save_inference_checkpoint(directory / f'{name}.pth', model.state_dict(), metainfo)
    return directory / f'{name}.py', directory / f'{name}.pth'
