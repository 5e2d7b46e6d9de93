"""DINOv2's patch features, from its Hugging Face files.

The forward pass is written out because ``transformers`` needs a newer torch than upstream MMSeg runs on.

Shapes: B images, T tokens of C channels, on a grid of (h, w) patches.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmseg.registry import MODELS
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from .base_encoder import BaseEncoder
from .hub import DEFAULT_ENCODER, EncoderFiles, build_damaged_encoder_error, find_encoder

# Increment this with any change here that changes the features, so that cached ones are not reused.
_IMPLEMENTATION_VERSION = 2
# The scores of this many queries fit in a CPU's cache.
_QUERIES_PER_BLOCK = 256
# Parts of the keys in the Hugging Face file, and what the modules below call them.
_RENAMED_KEYS = {
    'patch_embeddings.projection': 'patches',
    'position_embeddings': 'positions',
    'encoder.layer': 'blocks',
    'attention.attention': 'attention',
    'attention.output.dense': 'attention.output',
    'layer_scale1.lambda1': 'attention_scale',
    'layer_scale2.lambda1': 'mlp_scale',
}


class Embeddings(nn.Module):
    """Makes an image's tokens: the class token, then any registers, then one for each patch."""

    def __init__(self, channels: int, patch_size: int, num_positions: int, num_registers: int, antialias: bool) -> None:
        super().__init__()
        self.antialias = antialias
        self.patches = nn.Conv2d(3, channels, patch_size, stride=patch_size)
        self.cls_token = nn.Parameter(torch.empty(1, 1, channels))
        self.register_tokens = nn.Parameter(torch.empty(1, num_registers, channels))
        # The class token's position, then those of a square grid of patches.
        self.positions = nn.Parameter(torch.empty(1, num_positions, channels))

    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) -> (B, T, C)."""
        patches = self.patches(images)
        patches = patches + self._interpolate_positions(patches.shape[2:])
        # Registers have no position.
        leading = torch.cat([self.cls_token + self.positions[:, :1], self.register_tokens], dim=1)
        return torch.cat([leading.expand(len(images), -1, -1), patches.flatten(2).transpose(1, 2)], dim=1)

    def _interpolate_positions(self, grid: tuple[int, int]) -> Tensor:
        """Return the learned square of positions, resized to (1, C, h, w)."""
        learned = self.positions[:, 1:].transpose(1, 2)
        side = math.isqrt(learned.shape[2])
        square = learned.unflatten(2, (side, side)).float()
        resized = F.interpolate(square, grid, mode='bicubic', align_corners=False, antialias=self.antialias)
        return resized.to(learned.dtype)


def attend_in_blocks(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attention on (B, heads, T, C / heads). Unlike torch's fused kernel, it uses an AMD CPU's bfloat16 units."""
    scaled, heads = query / math.sqrt(query.shape[-1]), []
    for queries, keys, values in zip(
        *(tensor.contiguous().flatten(0, 1) for tensor in (scaled, key, value)), strict=True
    ):
        heads.append(torch.cat([(block @ keys.T).softmax(1) @ values for block in queries.split(_QUERIES_PER_BLOCK)]))
    return torch.stack(heads).view(query.shape)


class Attention(nn.Module):
    def __init__(self, channels: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.query = nn.Linear(channels, channels)
        self.key = nn.Linear(channels, channels)
        self.value = nn.Linear(channels, channels)
        self.output = nn.Linear(channels, channels)

    def forward(self, tokens: Tensor) -> Tensor:
        """(B, T, C) -> (B, T, C)."""
        query, key, value = (self._split_heads(layer(tokens)) for layer in (self.query, self.key, self.value))
        is_cpu_bf16 = tokens.device.type == 'cpu' and tokens.dtype == torch.bfloat16
        attended = (attend_in_blocks if is_cpu_bf16 else F.scaled_dot_product_attention)(query, key, value)
        return self.output(attended.transpose(1, 2).flatten(2))

    def _split_heads(self, tokens: Tensor) -> Tensor:
        """(B, T, C) -> (B, heads, T, C / heads)."""
        return tokens.unflatten(2, (self.num_heads, -1)).transpose(1, 2)


class Mlp(nn.Module):
    def __init__(self, channels: int, hidden_channels: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(channels, hidden_channels)
        self.fc2 = nn.Linear(hidden_channels, channels)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(tokens)))


class Block(nn.Module):
    """Attention, then an MLP. Each reads normalised tokens, and adds its result with a learned scale per channel."""

    def __init__(self, channels: int, num_heads: int, mlp_ratio: float, eps: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(channels, eps)
        self.attention = Attention(channels, num_heads)
        self.attention_scale = nn.Parameter(torch.empty(channels))
        self.norm2 = nn.LayerNorm(channels, eps)
        self.mlp = Mlp(channels, int(channels * mlp_ratio))
        self.mlp_scale = nn.Parameter(torch.empty(channels))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attention(self.norm1(tokens)) * self.attention_scale
        return tokens + self.mlp(self.norm2(tokens)) * self.mlp_scale


class VisionTransformer(nn.Module):
    """DINOv2's network, from its ``config.json`` and the sizes that its weights have."""

    def __init__(self, config: Mapping[str, Any], channels: int, num_positions: int, num_registers: int) -> None:
        super().__init__()
        self.patch_size, eps = config['patch_size'], config['layer_norm_eps']
        antialias = config['model_type'] == 'dinov2_with_registers'  # As these variants were trained.
        self.embeddings = Embeddings(channels, self.patch_size, num_positions, num_registers, antialias)
        self.blocks = nn.Sequential()
        for _ in range(config['num_hidden_layers']):
            self.blocks.append(Block(channels, config['num_attention_heads'], config['mlp_ratio'], eps))
        self.layernorm = nn.LayerNorm(channels, eps)

    def forward(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) normalised RGB -> (B, h, w, C), the last layer's patch tokens."""
        rows, columns = (side // self.patch_size for side in images.shape[2:])
        tokens = self.layernorm(self.blocks(self.embeddings(images)))
        return tokens[:, -rows * columns :].unflatten(1, (rows, columns))


def _convert_key(key: str) -> str:
    for hub_name, module_name in _RENAMED_KEYS.items():
        key = key.replace(hub_name, module_name)
    return key


def _load_network(files: EncoderFiles) -> VisionTransformer:
    weights = {_convert_key(key): value for key, value in load_file(files.weights).items()}
    weights.pop('embeddings.mask_token', None)  # Only pretraining uses it.
    _, num_positions, channels = weights['embeddings.positions'].shape
    registers = weights.setdefault('embeddings.register_tokens', torch.empty(1, 0, channels))
    with torch.device('meta'):  # Layers made here have no values, so no random numbers are drawn for them.
        network = VisionTransformer(files.config, channels, num_positions, num_registers=registers.shape[1])
    network.load_state_dict(weights, assign=True)
    return network


@MODELS.register_module()
class DINOv2Encoder(BaseEncoder):
    """The last layer's patch tokens of a DINOv2. Its weights are loaded only if an image is not in the cache.

    Args:
        name: A hub name, or a directory with the Hugging Face files.
    """

    def __init__(self, name: str = DEFAULT_ENCODER) -> None:
        super().__init__()
        self._files = files = find_encoder(name)
        self.revision = f'{_IMPLEMENTATION_VERSION}-{files.compute_revision()}'
        try:
            self.patch_size = files.config['patch_size']
            self.mean, self.std = self._read_normalisation(files.preprocessor)
        except (KeyError, TypeError, ValueError) as error:
            raise build_damaged_encoder_error(name, error) from error

    def _read_normalisation(self, preprocessor: Mapping[str, Any]) -> list[list[float]]:
        """Return the mean and the standard deviation for pixels in 0-255. The file's apply after it rescales those."""
        scale = preprocessor.get('rescale_factor', 1 / 255) if preprocessor.get('do_rescale', True) else 1
        mean = preprocessor.get('image_mean', np.divide(self.mean, 255))
        std = preprocessor.get('image_std', np.divide(self.std, 255))
        pair = (mean, std) if preprocessor.get('do_normalize', True) else (0, 1)
        return [(np.broadcast_to(values, 3) / scale).round(6).tolist() for values in pair]

    def prepare(self, device: torch.device, use_bfloat16: bool) -> None:
        try:
            network = _load_network(self._files)
        except (OSError, SafetensorError, KeyError, RuntimeError) as error:  # The last two: the files do not match.
            raise build_damaged_encoder_error(self._files.name, error) from error
        self.network = network.to(device, torch.bfloat16 if use_bfloat16 else torch.float32)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images.to(self.network.layernorm.weight.dtype)).movedim(3, 1)
