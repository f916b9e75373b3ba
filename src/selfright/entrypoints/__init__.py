"""Module paths that vLLM's users have in their scripts."""
