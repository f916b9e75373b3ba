"""Work whose cost a client controls. It runs in child processes, where it can be stopped."""
