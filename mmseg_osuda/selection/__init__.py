"""Scores the candidate checkpoints of a run, and selects the one that is saved."""
