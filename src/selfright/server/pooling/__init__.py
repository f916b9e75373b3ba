"""Routes that give numbers for each input: embeddings, classes and scores."""
