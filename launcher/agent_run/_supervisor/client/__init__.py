"""Asks a worker to supervise a run. This runs in the caller, and loads none of the supervisor."""
