"""The `qualify` command: it chooses the free GPUs, tests them in depth, watches them, and judges the results."""
