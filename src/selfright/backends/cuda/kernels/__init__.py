"""Triton kernels. Their callers check every shape and index first.

The same-bits rule: the order of every sum follows from the model's shapes and never from the
batch, and no row count is compiled in. Only a product's tile follows the batch: see product.py.
"""
