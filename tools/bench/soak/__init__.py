"""The soak: a long test that causes faults on a simulated node and checks the daemon. `make soak` runs it."""
