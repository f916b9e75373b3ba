"""What makes a model an embedder or a classifier: its settings, inputs, pooler and head."""
