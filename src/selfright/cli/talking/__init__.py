"""What `chat` and `complete` share: their flags, the terminal, and a model here or on a server."""
