"""Strict checkpoint loading for models without an adapter."""

from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmseg.registry import HOOKS

from ...io.checkpoints.key_matching import check_weights
from ...io.checkpoints.unwrapping import extract_weights
from ...models.heads.entropy_fusion import EntropyFusionHead
from ..model_wrappers import unwrap_model


@HOOKS.register_module()
class StrictLoadHook(Hook):
    """Raises `InputError` if the keys or shapes of ``load_from`` do not match the model.

    Args:
        enabled: False restores MMEngine's non-strict loading, which fine-tuning to other classes requires.
    """

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        model = unwrap_model(runner.model)
        if self.enabled and not isinstance(model.decode_head, EntropyFusionHead):  # It loads its source checkpoints.
            name = runner._load_from or 'The checkpoint'
            check_weights(model, extract_weights(checkpoint, name), name)
