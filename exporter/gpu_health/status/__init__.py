"""What Slurm and Kubernetes share: what takes a node out of service, and the evidence that brings it back."""
