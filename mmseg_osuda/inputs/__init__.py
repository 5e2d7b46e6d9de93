"""Validates the model, the images and the annotations into frozen specs."""
