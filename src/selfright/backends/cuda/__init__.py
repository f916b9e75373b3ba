"""The GPU back end: PyTorch tensors, Triton kernels and CUDA graphs."""
