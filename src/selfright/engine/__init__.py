"""Import paths that exist only because vLLM has them. Each module is an alias."""
