"""What `catalog` lists for Linux, for macOS."""

SYSTEM_TREES = ("/usr", "/bin", "/sbin", "/opt", "/System", "/Library", "/private/etc")
