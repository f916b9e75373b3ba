"""Guesses at the next tokens. A guess costs a row, and can save a step; it never changes a bit."""
