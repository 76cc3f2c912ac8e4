"""A cgroup for each attempt, on pure v2, hybrid and v1-only hosts."""
