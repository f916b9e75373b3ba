"""What `selfright map` runs: a table in, and the same table out, with columns of results."""
