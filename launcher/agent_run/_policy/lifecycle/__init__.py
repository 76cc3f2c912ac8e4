"""How a run starts, ends and restarts. Pure."""
