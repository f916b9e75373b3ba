"""Restates a JSON schema in the keywords that llguidance enforces, and admits nothing more."""
