"""The predictor of ``predict --adapt``."""

from dataclasses import replace

from ..datasets.target_images import TargetImages
from ..inference.batch_predictor import BatchPredictor
from ..inputs.image_set import ImageSet
from ..inputs.image_statistics import find_unsuitable_images
from ..inputs.pipeline_spec import PipelineSpec
from ..inputs.source_model import SourceModel, get_second_view_options
from ..inputs.tile_sampling import sample_tiles
from ..models.layers.augmented_view import AugmentedView
from ..recipes.recipe import load_recipe
from ..utils.logger import logger
from .norm_selection import MIN_IMAGES_FOR_EVERY_LAYER, list_norm_updates, select_norm_update

_MAX_TILES = 32
# If no norm update wins, colour may be what distinguishes the classes, so an image's own statistics count less.
_SOURCE_WEIGHT_WITHOUT_UPDATE = 0.85


def build_adapted_predictor(
    source_model: SourceModel, images: ImageSet, pipeline: PipelineSpec, amp: bool = True
) -> BatchPredictor:
    """Return a predictor that has the norm update which `adapt` would select, and then adapts to each image."""
    images = sample_tiles(images, max_count=_MAX_TILES)
    unsuitable = find_unsuitable_images(images.statistics, images.bits)
    usable, weights = [file for file in images.files if file not in unsuitable], source_model.weights
    view = AugmentedView(**get_second_view_options([source_model]))
    if len(usable) >= MIN_IMAGES_FOR_EVERY_LAYER and pipeline.is_pack_lossless:
        recipe, model = load_recipe('source-free'), source_model.build_padded_segmentor()
        assert recipe.by_size is not None
        min_prior = recipe.by_size.compute_min_prior(len(usable))
        updates = list_norm_updates(recipe.config.model.labelling.candidates, min_prior, model, len(usable))
        target = TargetImages(usable, [images.loader, *pipeline.transforms])
        selection = select_norm_update(model, target, updates, view, amp)
        logger.info(f'Selected by view consistency: {updates[selection.selected_index].name}.')
        weights, view = model.state_dict(), selection.second_view
        if not selection.is_updated:
            view = replace(view, prior=_SOURCE_WEIGHT_WITHOUT_UPDATE)
    return source_model.build_predictor(pipeline, weights, view, amp=amp)
