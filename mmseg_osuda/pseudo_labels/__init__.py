"""Pseudo-labels for the target images, from teachers, an encoder and refiners. It needs no Runner."""

from . import encoders, refiners
