"""Runs experiment protocols, for the ``grid`` command."""
