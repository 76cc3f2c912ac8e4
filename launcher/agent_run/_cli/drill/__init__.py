"""`agent-ctl drill`: a rehearsal of the switch, under a tenant of its own."""
