"""Checks that a process's memory, threads, file descriptors and children don't grow over its life."""

from typing import NamedTuple

from tests.support import processes
from tools.bench.soak.page import Violation


class Footprint(NamedTuple):
    """The resources that one process uses at one moment."""

    heap_mib: float
    threads: int
    descriptors: int
    children: int

    @classmethod
    def of(cls, pid: int) -> "Footprint":
        return cls(
            processes.heap_mib(pid),
            processes.threads(pid),
            processes.descriptors(pid),
            len(processes.children(pid)),
        )


# This much growth is allowed, because a sample may be taken during a write of the state file, a scrape, or two probes
# with their pipes. The heap also keeps 4 MiB after the table of connections has once been full.
_SLACK = Footprint(heap_mib=5, threads=1, descriptors=8, children=2)


def check_flat(role: str, life: list[Footprint]) -> None:
    """Raises Violation on a leak: when even the lowest late sample is well above the highest early sample."""
    if not (third := len(life) // 3):
        return
    for name, slack, values in zip(Footprint._fields, _SLACK, zip(*life, strict=True), strict=True):
        early, late = max(values[:third]), min(values[-min(third, 5) :])
        if late > early + slack:
            raise Violation(f"the {role}'s {name} grew from {early:g} to {late:g} in {len(life)} steps")
