"""Reads annotations in any format as labels in a model's classes, and writes pre-labels for labelling tools.

1. `export` lists the files of a path, and `formats` parses them into `Annotation`, the result type of every format.
2. `image_matching` finds each annotation's image.
3. `masks` decodes mask files and `vector_labels` rasterizes shapes, both in the classes that `class_map` resolves.
4. `label_set` runs steps 2 and 3, and returns the `LabelSet` that the commands read.

A format that is also written takes `prelabels`, and encodes masks through `run_lengths`.
"""
