"""Measurements of Selfright against llama.cpp and against this machine's limits."""
