"""Typed recipes, and the run config that is composed from a recipe and the validated inputs."""
