"""The Linux backend for hosts that allow no user namespaces."""
