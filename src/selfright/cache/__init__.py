"""Which sequence holds which page and state slot, and how their contents outlast a worker."""
