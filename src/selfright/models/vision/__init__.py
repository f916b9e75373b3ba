"""Vision towers: the encoders that turn an image into the embeddings of prompt tokens."""
