"""Sharing a project: its users, what members may do, their uploads, and the move to a bucket."""
