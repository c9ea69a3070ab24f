"""The Slurm hooks. They need only the standard library, and reach the exporter through its commands."""
