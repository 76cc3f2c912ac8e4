"""Reads this machine, and turns what it finds into the facts that a Plan is compiled from."""
