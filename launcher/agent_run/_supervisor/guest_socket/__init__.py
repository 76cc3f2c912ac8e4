"""Answers the requests that a run sends to its supervisor."""
