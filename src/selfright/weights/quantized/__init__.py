"""Checkpoints that are stored quantised: FP8, FP4, AWQ, GPTQ and compressed-tensors."""
