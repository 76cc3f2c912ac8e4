"""The host's side of the throwaway test guest."""
