"""Finding checkpoints, and reading their tensors in every format that they come in."""
