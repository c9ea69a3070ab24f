"""Gets a status, a probe or the history, from a daemon or without one."""
