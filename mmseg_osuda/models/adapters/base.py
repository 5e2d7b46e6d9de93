"""What all adapters share: they are the segmentor they wrap, plus a training signal."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn

import torch
from mmengine.config import ConfigDict
from mmseg.models import BaseSegmentor
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from ...io.checkpoints.key_matching import check_weights
from ...ops.cross_entropy import IGNORE_INDEX
from ...ops.resizing import resize_maps
from ...utils.errors import InputError, check_choice
from ...utils.precision import run_in_bf16, run_with_float32_fallback
from ..layers.logits import get_last_head
from ..layers.memory_format import is_channels_last_slower_in_training, use_channels_last
from ..layers.norm_layers import allow_small_feature_maps, find_statistics_layers, override_attributes
from .run_context import RunContext, TrainingSetup


class Adapter(BaseSegmentor):
    """Wraps any segmentor, and exposes its modules under their own names, so that their ``state_dict`` is the same.

    Args:
        segmentor: The config of a stock model.
        channels_last: Keep convolution weights in the faster memory format.
        data_preprocessor, pretrained, train_cfg, test_cfg: Passed on to the segmentor if set.
            MMSeg's tools add these to whatever model a config names.
    """

    segmentor: BaseSegmentor
    is_init: bool

    def __init__(
        self,
        segmentor: dict,
        channels_last: bool = True,
        data_preprocessor: dict | None = None,
        pretrained: str | None = None,
        train_cfg: dict | None = None,
        test_cfg: dict | None = None,
    ) -> None:
        super().__init__()
        self.segmentor_cfg = ConfigDict(segmentor)
        if data_preprocessor is not None:
            self.segmentor_cfg.setdefault('data_preprocessor', data_preprocessor)
        overrides = dict(pretrained=pretrained, train_cfg=train_cfg, test_cfg=test_cfg)
        self.segmentor_cfg.update({key: value for key, value in overrides.items() if value is not None})
        model = MODELS.build(copy.deepcopy(self.segmentor_cfg))  # Building changes the config.
        if channels_last:
            use_channels_last(model)
        else:  # A backbone may have converted itself.
            model.to(memory_format=torch.contiguous_format)
        # Sharing the tables, not copying them, keeps both views right when the Runner swaps SyncBN layers.
        shared = ('_modules', '_parameters', '_buffers', '_non_persistent_buffers_set')
        self.__dict__.update({name: vars(model)[name] for name in shared}, segmentor=model)
        self.align_corners, self.out_channels = model.align_corners, model.out_channels
        self.num_classes = max(model.out_channels, 2)
        self.ignore_index = get_last_head(model).ignore_index

    def list_hooked_modules(self) -> list[nn.Module]:
        """Return the modules whose outputs a training step reads or changes."""
        return []

    def init_weights(self) -> None:
        if not self.is_init:
            self.segmentor.init_weights()
            self.is_init = True

    def train(self, mode: bool = True) -> 'Adapter':
        self.training = mode
        self.segmentor.train(mode)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        check_weights(self, {key[len(prefix) :]: value for key, value in state_dict.items() if key.startswith(prefix)})
        self.segmentor._load_from_state_dict(state_dict, prefix, *args)

    def extract_feat(self, inputs: Tensor) -> Any:
        return self.segmentor.extract_feat(inputs)

    def encode_decode(self, inputs: Tensor, batch_img_metas: list[dict]) -> Tensor:
        return self.segmentor.encode_decode(inputs, batch_img_metas)

    def _forward(self, inputs: Tensor, data_samples: list[SegDataSample] | None = None) -> Any:
        return self.segmentor._forward(inputs, data_samples)

    def predict(self, inputs: Tensor, data_samples: list[SegDataSample] | None = None) -> list[SegDataSample]:
        return self.segmentor.predict(inputs, data_samples)


def get_adapter_class(model: Any) -> type:
    """Return the class of the adapter that a model's config names; ``object`` if it holds none."""
    if not isinstance(model, Mapping):
        return type(model)
    model = model.get('module', model)  # As `test.py --tta` wraps it.
    model_type = model.get('type') if isinstance(model, Mapping) and 'segmentor' in model else None
    model_type = MODELS.get(model_type) if isinstance(model_type, str) else model_type
    return model_type if isinstance(model_type, type) else object


class InferenceAdapter(Adapter):
    """An adapter that adapts to each image as it predicts it. The model's own weights never change.

    Args:
        amp: Use bfloat16 where the hardware has it.

    Attributes:
        stream_state: What an online method retains between images.
    """

    def __init__(self, segmentor: dict, amp: bool = True, **kwargs: Any) -> None:
        super().__init__(segmentor, **kwargs)
        self.amp = amp
        self.stream_state: Any = None

    def reset(self) -> None:
        """Forget the images so far. Loading weights does that too."""
        self.stream_state = None

    def _load_from_state_dict(self, *args: Any) -> None:
        self.reset()
        super()._load_from_state_dict(*args)

    def loss(self, inputs: Tensor, data_samples: Sequence[SegDataSample]) -> NoReturn:
        raise InputError(f'{type(self).__name__} adapts while it predicts, and does not train. Use tools/test.py.')

    def predict(self, inputs: Tensor, data_samples: list[SegDataSample] | None = None) -> list[SegDataSample]:
        return self.segmentor.postprocess_result(resize_maps(self.inference(inputs), inputs.shape[2:]), data_samples)

    def inference(self, inputs: Tensor, batch_img_metas: list[dict] | None = None) -> Tensor:
        def infer_images() -> Tensor:
            return torch.cat([self.adapt_and_infer(image[None].clone()) for image in inputs])

        with torch.inference_mode(False), override_attributes(self.segmentor.modules(), training=False):
            return run_in_bf16(self, infer_images, self.amp)

    def adapt_and_infer(self, image: Tensor) -> Tensor:
        """Return the head's output for one (1, 3, H, W) image. It may be smaller than the image."""
        raise NotImplementedError


class TrainingAdapter(Adapter):
    """An adapter that trains the graph the model predicts with. Auxiliary heads stay as they are.

    Args:
        norm_stats: ``'batch'`` trains with batch statistics where the segmentor itself would;
            ``'frozen'`` uses the stored ones and leaves them unchanged.
        train_norm_affine: Whether the weights and biases of those norm layers may train.
    """

    def __init__(
        self,
        segmentor: dict,
        norm_stats: Literal['batch', 'frozen'] = 'batch',
        train_norm_affine: bool = True,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault('channels_last', not is_channels_last_slower_in_training())
        super().__init__(segmentor, **kwargs)
        check_choice('norm_stats', norm_stats, ('batch', 'frozen'))
        self.norm_stats = norm_stats
        self.step = 0
        self.teachers: dict[str, nn.Module] = {}
        if self.segmentor.with_auxiliary_head:
            self.auxiliary_head.requires_grad_(False)
        if not train_norm_affine:
            for layer in find_statistics_layers(self):
                layer.requires_grad_(False)

    @property
    def needs_source_weights(self) -> bool:
        """Whether training starts from the checkpoint in ``load_from``."""
        return True

    def prepare(self, context: RunContext) -> TrainingSetup:
        """Do the work that precedes training. The Runner calls this on every rank, before it loads any weights."""
        return TrainingSetup(context.load_from if self.needs_source_weights else None)

    def register_teacher(self, name: str, teacher: nn.Module) -> None:
        """Hold ``teacher``, such as an EMA copy of the segmentor, as ``teachers[name]``.

        It is frozen, stays in evaluation mode and follows the adapter's device. It is not a submodule: checkpoints
        store it beside the weights, and neither the optimizer nor DDP sees it.
        """
        self.teachers[name] = teacher.requires_grad_(False).eval()

    def _apply(self, *args: Any, **kwargs: Any) -> 'TrainingAdapter':
        for teacher in vars(self).get('teachers', {}).values():
            teacher._apply(*args, **kwargs)
        return super()._apply(*args, **kwargs)

    def get_adaptation_state(self) -> dict[str, Any]:
        """Return what a resumed run needs besides the weights. It is saved beside them."""
        teachers = {name: teacher.state_dict() for name, teacher in self.teachers.items()}
        return dict(step=self.step, teachers=teachers) if teachers else dict(step=self.step)

    def load_adaptation_state(self, state: dict[str, Any]) -> None:
        self.step = state['step']
        for name, teacher in self.teachers.items():
            teacher.load_state_dict(state['teachers'][name])

    def train(self, mode: bool = True) -> 'TrainingAdapter':
        super().train(mode)
        if self.norm_stats == 'frozen':
            for layer in find_statistics_layers(self):
                layer.eval()
        # PIDNet and DDRNet return extra maps when these two flags are set. Their layers go on training.
        self.backbone.training = self.decode_head.training = False
        return self

    def loss(self, inputs: Tensor, data_samples: Sequence[SegDataSample]) -> dict[str, Tensor]:
        labels = torch.cat([sample.gt_sem_seg.data for sample in data_samples])
        labels = labels.masked_fill(labels == self.ignore_index, IGNORE_INDEX)
        with allow_small_feature_maps(self):
            losses = run_with_float32_fallback(self, lambda: self.adaptation_loss(inputs, labels, data_samples))
        self.step += 1
        return losses

    def adaptation_loss(self, inputs: Tensor, labels: Tensor, samples: Sequence[SegDataSample]) -> dict[str, Tensor]:
        """Return the named losses for ``inputs`` (B, 3, H, W) and ``labels`` (B, H, W)."""
        raise NotImplementedError
