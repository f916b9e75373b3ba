"""Reads a GGUF file as the config, tokenizer and tensors that it was made from."""
