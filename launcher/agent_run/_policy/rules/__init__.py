"""Rules on a key: what a request with a secret may be. Nothing here does I/O."""
