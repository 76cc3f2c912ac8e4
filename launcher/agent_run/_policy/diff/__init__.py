"""Showing what a run changed: which lines differ, the patch for a file, and a resumed run as a whole."""
