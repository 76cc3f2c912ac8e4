"""Thin layers over the kernel, and the processes that live inside a run."""
