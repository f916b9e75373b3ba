"""One model over several processes: how ranks meet, exchange activations, and keep in step."""
