"""Decides when to probe, runs the probes, and keeps their records."""
