"""Every verb that a person can apply to runs. `Operator` is the way in."""
