"""Plain PyTorch operations on CPU tensors: the reference for every native kernel."""
