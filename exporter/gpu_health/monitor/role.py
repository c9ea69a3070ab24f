"""What differs between the daemon and the commands that watch a node for a moment."""

from typing import NamedTuple


class Role(NamedTuple):
    keeps_watch: bool = False  # else it probes until it has a verdict, and writes nothing
    obeys_pauses: bool = True
    sees_whole_node: bool = True  # else only a job's GPUs, and the others are not lost
    has_routine_probes: bool = True
    needs_allocations: bool = False  # so it asks where the daemon does which GPUs are given out


DAEMON, CHECK = Role(keeps_watch=True), Role()
PROBE = Role(has_routine_probes=False)
QUALIFY = Role(has_routine_probes=False, needs_allocations=True)
DOCTOR = Role(obeys_pauses=False, sees_whole_node=False, has_routine_probes=False)
