"""The `selfright` command: one module for each of its commands."""
