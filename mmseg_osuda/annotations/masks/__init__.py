"""Decodes mask files: ids, palettes, colours, or black and white.

`stored_values` reads a file, and `label_statistics` records what it holds. From the statistics of a set, `detection`
selects the one `LabelEncoding` among the `interpretations` that fits. `mask_labels` applies it to each image.
"""

from .encoding import LabelEncoding, resize_label
