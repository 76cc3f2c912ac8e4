"""Reading and guarding git repositories on the host. git itself never runs outside a sandbox."""
