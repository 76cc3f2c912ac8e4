"""The Seatbelt backend: launching through sandbox-exec, and finding a run's processes by their profile."""
