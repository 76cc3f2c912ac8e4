"""What Linux and macOS share. The spawner loads some of it, so it needs only the standard library."""
