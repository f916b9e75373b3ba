"""vLLM's own examples and server tests, and lm-eval, run against Selfright."""
