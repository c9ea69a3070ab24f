"""Describes how the monitor differs between the daemon and the commands that watch a node briefly."""

from typing import NamedTuple


class Role(NamedTuple):
    """The monitor's behaviour in one kind of process."""

    # True for the daemon. If false, the monitor probes only until it has a verdict, and saves nothing.
    is_daemon: bool = False
    # If false, the monitor sees only a job's GPUs, and does not report the other GPUs as lost.
    sees_whole_node: bool = True
    has_routine_probes: bool = True
    # If true, the command finds out which GPUs are allocated from the same sources as the daemon.
    needs_allocations: bool = False
    # If true, the first poll and each extra poll read all error counters, even those whose calls are slow.
    needs_fresh_counters: bool = False


DAEMON, CHECK = Role(is_daemon=True), Role()
PROBE = Role(has_routine_probes=False)
QUALIFY = Role(has_routine_probes=False, needs_allocations=True, needs_fresh_counters=True)
DOCTOR = Role(sees_whole_node=False, has_routine_probes=False)
