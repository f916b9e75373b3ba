"""Speech to text, for a recording of any length."""
