"""The proxy: a process for each attempt that needs one, outside the sandbox, and held and killed with it."""
