"""The `qualify` command: it chooses the free GPUs, tests them in depth, watches them, and judges the results.

A target is a whole GPU or one MIG instance. A pass is one part of the test: memory, host transfers, compute or peer
transfers. A round runs every pass once, and a run has one or more rounds.
"""
