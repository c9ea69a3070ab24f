"""Draws conclusions from a status document, for the commands, the status page, Slurm and Kubernetes.

That includes what takes a node out of service, and the evidence that lets the node return.
"""
