"""Reads and writes images, rasters, video, configs and checkpoints."""
