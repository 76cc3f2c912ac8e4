"""What a run may do: options and profiles in, a Plan out. Pure."""
