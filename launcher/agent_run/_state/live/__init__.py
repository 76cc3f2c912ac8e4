"""The files of runs that have not ended."""
