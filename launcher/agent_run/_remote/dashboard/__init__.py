"""One page for a browser. A client of the control plane, and of the fleet if there is one."""
