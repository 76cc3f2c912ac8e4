"""The macOS launch: on a Mac for real, and on Linux against stand-ins for its system calls."""
