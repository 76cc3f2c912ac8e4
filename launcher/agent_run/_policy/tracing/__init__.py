"""What --trace makes of the files that a run has asked for."""
