"""What an apply would do, and what it could cost. Nothing here changes anything."""
