"""Starts worker processes and talks to them, on this host or on a Ray cluster."""
