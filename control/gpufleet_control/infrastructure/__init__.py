"""Applying and deleting what runs stand on: fleets, gateways and volumes."""
