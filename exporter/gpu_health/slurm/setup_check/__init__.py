"""`slurm check-settings`, which says what keeps the hooks from protecting this node, and which line to change."""
