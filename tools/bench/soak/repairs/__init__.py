"""The part of the soak in which the Slurm hooks repair a node."""
