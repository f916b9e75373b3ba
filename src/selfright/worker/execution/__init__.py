"""Runs a scheduled step through the model, and turns its results into tokens or embeddings."""
