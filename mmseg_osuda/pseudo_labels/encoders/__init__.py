"""The registered encoders: frozen networks that map images to feature grids. `base_encoder` has the interface."""

from . import dinov2
from .base_encoder import BaseEncoder
from .hub import DEFAULT_ENCODER, find_encoder
