"""The control plane: plain files and the kernel. Stopping needs nothing else."""
