"""Collects the facts about the node, schedules probes, keeps the state file and publishes snapshots."""
