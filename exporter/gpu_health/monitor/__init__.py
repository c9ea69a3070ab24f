"""Owns the facts, schedules probes, keeps the state file and publishes snapshots."""
