"""Getting a scope from systemd. A host without it never imports this."""
