"""The part of --trace that runs in init."""
