"""The audit log and ended runs. Nothing on the kill path waits for it."""
