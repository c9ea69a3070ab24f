"""Sources observe and never judge."""
