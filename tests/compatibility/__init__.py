"""What earlier releases promised and wrote. Only the commands, the public imports and the stored files."""
