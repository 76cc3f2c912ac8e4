"""The agent-run and agent-ctl commands."""
