"""Images in a prompt: fetching, decoding and resizing."""
