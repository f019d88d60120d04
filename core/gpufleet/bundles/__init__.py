"""What a run takes from the user's machine, and what it brings back."""
