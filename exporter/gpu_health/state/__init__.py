"""Manages the state folder and the daemon's socket, through which commands and the daemon share information."""
