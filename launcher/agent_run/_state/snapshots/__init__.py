"""Snapshots of the trees that a run may write, and putting those trees back."""
