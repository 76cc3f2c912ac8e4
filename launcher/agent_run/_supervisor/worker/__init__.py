"""The supervisor as a service to Python callers. It runs in worker processes, never in theirs."""
