"""Puts protected paths back when an attempt ends, for a backend that cannot keep them read-only."""
