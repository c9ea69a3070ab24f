"""`doctor --job`, which says from any machine why a Slurm job died.

It asks Slurm about the job, asks the job's nodes for their history, reads the job's log, and then names one cause.
"""
