"""The registered refiners. `base_refiner` has the protocol."""

from . import annotation_refiner, feature_probe, thin_classes
