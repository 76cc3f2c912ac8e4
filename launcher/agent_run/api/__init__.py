"""The side of the Python API that runs in the caller."""
