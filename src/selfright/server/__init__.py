"""The HTTP server: one module for each wire format, over one internal request."""
