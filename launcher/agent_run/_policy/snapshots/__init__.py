"""Decisions about snapshots: what to skip, what has changed, and what an undo should do."""
