"""The agent-ctl command."""
