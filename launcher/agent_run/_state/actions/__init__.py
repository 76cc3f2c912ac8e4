"""Registering, stopping, pausing and finishing a live run. Supervisors and the Operator both use these."""
