"""The Slurm hooks: the Prolog, the Epilog and the health check.

The scripts that Slurm calls only start the command `slurm HOOK`, and this package does the work.
"""
