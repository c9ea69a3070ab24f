"""How commands reach the daemon: the state folder, its pauses and its socket."""
