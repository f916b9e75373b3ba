"""What the processes share: settings, messages, errors and the progress page."""
