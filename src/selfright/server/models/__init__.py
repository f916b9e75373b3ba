"""The models that a server answers for: one that is always loaded, or several that take turns."""
