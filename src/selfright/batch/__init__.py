"""Batch jobs: a file of requests in, and a file of replies out, in the same order."""
