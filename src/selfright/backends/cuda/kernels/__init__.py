"""Triton kernels. Their callers check every shape and index first.

The same-bits rule: tile sizes follow from the model's shapes and never from the batch, no sum is
split by the batch's size, and no row count is compiled in.
"""
