"""What arguments mean and which are refused, from shapes and types alone. Every front uses it."""
