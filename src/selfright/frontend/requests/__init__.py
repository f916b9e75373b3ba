"""From a prompt and its parameters to a checked request, and from its tokens to outputs."""
