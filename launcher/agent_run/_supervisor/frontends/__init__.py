"""What stands between a run and the shell that started it."""
