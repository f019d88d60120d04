"""Getting into a running job from the user's machine: SSH, aliases and forwarded ports."""
