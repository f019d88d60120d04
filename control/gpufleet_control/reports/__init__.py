"""What there is and what it costs. Nothing here starts Pulumi."""
