"""Thin adapters to agent frameworks. Each needs the extra of the same name."""
