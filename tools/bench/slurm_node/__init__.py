"""A simulated Slurm node with the real hooks and the real daemon. The repair benchmark and the soak share it."""
