"""The registered transforms."""

from . import augmentation, custom_image_loader, custom_label_loader, label_loading, loading, tracked_compose
