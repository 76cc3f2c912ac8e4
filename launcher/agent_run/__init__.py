"""Run AI agents with exactly the powers they were granted, and always be able to stop them."""

__version__ = "0.1.0"
