"""Routes that take or give token ids."""
