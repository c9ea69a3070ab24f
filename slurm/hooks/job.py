"""The job that a Prolog or Epilog runs for, and which GPUs its numbers mean."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from hooks.report import Document


@dataclass(frozen=True)
class Job:
    id: str
    sluid: str  # stands for the id in cgroup paths from Slurm 26.05
    uid: str
    numbers: tuple[int, ...]  # places in Slurm's own list of the node's GPUs

    @classmethod
    def current(cls) -> Job:
        read = os.environ.get
        given = read("SLURM_JOB_GPUS") or read("CUDA_VISIBLE_DEVICES", "")  # gres/mps may set only the second
        numbers = tuple(int(word) for word in given.split(",") if re.fullmatch(r"[0-9]{1,9}", word))
        return cls(read("SLURM_JOB_ID", ""), read("SLURM_JOB_SLUID", ""), read("SLURM_JOB_UID", ""), numbers)

    def gpus(self, gpus: list[Document], numbering: Sequence[str]) -> list[Document]:
        """Where the numbers can be read in more than one way, every GPU that they may mean."""
        kind = numbering[0]
        if kind not in ("either", "device-files", "pci"):
            return _named(gpus, [numbering[number] for number in self.numbers if number < len(numbering)])
        if any(gpu["mig_enabled"] for gpu in gpus):  # then Slurm counts instances
            return gpus
        by_file = _named(gpus, [f"/dev/nvidia{number}" for number in self.numbers])
        on_bus = sorted(gpus, key=lambda gpu: gpu["pci_bus_id"])
        by_bus = [gpu for place, gpu in enumerate(on_bus) if place in self.numbers]
        meant = {"device-files": by_file, "pci": by_bus, "either": by_file + by_bus}[kind]
        return [gpu for gpu in gpus if gpu in meant]


def _named(gpus: list[Document], names: list[str]) -> list[Document]:
    def names_of(gpu: Document) -> set[str]:
        return {gpu["pci_bus_id"], f"/dev/nvidia{gpu['minor']}"}

    # A GPU that never answered has no known device file, so it may be the one that nothing matches.
    unmatched = set(names).difference(*map(names_of, gpus))
    return [gpu for gpu in gpus if names_of(gpu) & {*names} or (unmatched and gpu["minor"] is None)]
