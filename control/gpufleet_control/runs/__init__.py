"""A run from its record to its end: starting it, following it, copying its files and stopping it."""
