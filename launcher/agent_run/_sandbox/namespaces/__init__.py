"""The Linux backend that gives a run its own mounts, processes and network."""
