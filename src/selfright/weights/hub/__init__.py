"""Finds a model by its name: on disk, in the hub's cache, or by downloading it."""
