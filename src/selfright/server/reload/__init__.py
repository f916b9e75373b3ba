"""SIGHUP: a new server takes over the listening sockets, and the old one finishes its work."""
