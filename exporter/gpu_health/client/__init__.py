"""Gets a node's status, probe results or history, either from a daemon or without a daemon."""
