"""A model folder's files, and the tensors that lie in safetensors files and pickles."""
