"""Building a sandbox on this host, and reaching its processes. `Backend` is the way in."""
