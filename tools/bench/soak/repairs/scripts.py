"""Draws the script of each incident: the fault, and everything that gets in the way of its repair."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from tools.bench.slurm_node.faults import FAULTS, Fault
from tools.bench.soak.order import shuffled_forever

Reset = Literal["works", "fails", "hangs"]
JobKind = Literal["a job on a GPU", "a job that has not opened CUDA", "a suspended job"]
Outsider = Literal["a process outside Slurm", "a process outside Slurm without a context"]
Victim = Literal[
    "hooks", "the reset's shell", "the reset's timeout", "the reset's pause", "nvidia-smi", "the whole reset"
]
Moment = Literal["after the drain", "as the repair is about to start", "during the reset", "during the test"]
AdminAct = Literal["takes the drain over", "resumes the node"]


@dataclass(frozen=True)
class Script:
    """One incident."""

    fault: Fault
    reset: Reset
    job: JobKind | None  # the job that the node has when the fault begins
    outsider: Outsider | None
    victim: Victim | None  # what gets `kill -9`
    admin: tuple[AdminAct, Moment] | None
    is_a_new_day: bool  # whether a day has passed since the node's last incident

    def __str__(self) -> str:
        victim, admin = self.victim and f"kill -9 of {self.victim}", self.admin and f"an admin {' '.join(self.admin)}"
        return "; ".join(
            filter(None, [self.fault.name, f"a reset {self.reset}", self.job, self.outsider, victim, admin])
        )


def scripts(seed: int) -> Iterator[Script]:
    """Yields scripts without end. They depend only on the seed."""
    chance = random.Random(f"scripts {seed}")
    admins = [(act, moment) for act in get_args(AdminAct) for moment in get_args(Moment)]
    for fault, reset, job, outsider, victim, admin in zip(
        shuffled_forever(FAULTS, f"faults {seed}"),
        shuffled_forever(["works", "works", *get_args(Reset)], f"resets {seed}"),
        shuffled_forever([None, *get_args(JobKind)], f"jobs {seed}"),
        shuffled_forever([None] * 3 + [*get_args(Outsider)], f"outsiders {seed}"),
        shuffled_forever([None, "hooks", "hooks", *get_args(Victim)], f"victims {seed}"),
        shuffled_forever([None] * len(admins) + admins, f"admins {seed}"),
        strict=False,
    ):
        yield Script(fault, reset, job, outsider, victim, admin, is_a_new_day=chance.random() < 0.4)
