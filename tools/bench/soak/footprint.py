"""Whether memory, threads, descriptors and children stay flat over each process's life."""

from typing import NamedTuple

from tests.support import processes
from tools.bench.soak.page import Violation


class Footprint(NamedTuple):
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


# What a sample may catch in passing: a write of the state file, a scrape, two probes and their pipes.
# The heap also keeps the 4 MiB that a full table of connections once took.
_SLACK = Footprint(heap_mib=5, threads=1, descriptors=8, children=2)


def check_flat(role: str, life: list[Footprint]) -> None:
    """A leak lifts even the lowest of the late samples above the highest of the early ones."""
    if not (third := len(life) // 3):
        return
    for name, slack, values in zip(Footprint._fields, _SLACK, zip(*life, strict=True), strict=True):
        early, late = max(values[:third]), min(values[-min(third, 5) :])
        if late > early + slack:
            raise Violation(f"the {role}'s {name} grew from {early:g} to {late:g} in {len(life)} steps")
