"""Defines the settings, and reads them from flags, environment variables and the config file."""
