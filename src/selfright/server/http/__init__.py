"""HTTP for every wire format: connections, access, JSON bodies, replies and errors."""
