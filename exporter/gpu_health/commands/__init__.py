"""The small commands, with one module for each, and the code that starts the daemon."""
