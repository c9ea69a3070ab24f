"""Keeps what happened to each card and job in one SQLite file, across restarts and reboots."""
