"""A loopback of its own for a run that has no network namespace.

The run's TCP sockets are real ones on the host's loopback, so data never passes through init. But init makes
each of them, sealed against strangers, and only init binds or connects one. The addresses that the run sees
exist only in init's tables: behind each server is some other port of the host's.
"""
