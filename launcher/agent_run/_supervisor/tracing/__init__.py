"""The part of --trace that runs outside the sandbox."""
