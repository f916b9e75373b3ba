"""Builds a tokenizer from a checkpoint's files, and encodes text with it."""
