"""The agent-run command."""
