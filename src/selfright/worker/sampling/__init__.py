"""What one sequence may draw next, and when it stops: its parameters and its grammar."""
