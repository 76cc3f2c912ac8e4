"""`agent-ctl doctor`: real runs, with a state directory and dummy targets of their own."""
