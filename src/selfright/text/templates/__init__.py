"""Reads chat templates, and renders them in a sandbox."""
