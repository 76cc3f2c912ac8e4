"""A cgroup for each attempt, on pure v2 and hybrid hosts."""
