"""The batched, tiled predictor that commands, teachers and selection use."""
