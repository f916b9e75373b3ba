"""From a config to a running step loop: what fits, where it runs, and loading."""
