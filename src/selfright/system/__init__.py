"""What the host provides: its limits, child processes, logs and standard streams."""
