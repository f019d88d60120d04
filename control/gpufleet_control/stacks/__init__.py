"""Driving Pulumi on the CLI's own stacks."""
