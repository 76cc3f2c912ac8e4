"""The terminal of a run: what its program has done to it, and showing that to people."""
