"""Checkpoints that are stored quantised: FP8, AWQ, GPTQ and compressed-tensors."""
