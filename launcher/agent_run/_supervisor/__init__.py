"""Carries out what the lifecycle decides, for one run."""
