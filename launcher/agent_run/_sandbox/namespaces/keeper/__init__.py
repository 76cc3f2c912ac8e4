"""The keeper: a process outside the run that puts its guards back when the host replaces a guarded file."""
