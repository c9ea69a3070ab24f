"""Plumbing that every package may use. Nothing here knows about GPUs."""
