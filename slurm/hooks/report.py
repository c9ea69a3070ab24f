"""What `check` said, and whether a hook may act on it."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass
from typing import Any

Document = dict[str, Any]

FINE, FAILED = 0, 1
SEPARATOR = "; "  # between findings, in check's summary and in a drain reason
_FOUND_BY_PROBES = re.compile(r"probe_failed|cuda_invisible|cuda_init_failed")


def targets(gpu: Document) -> list[Document]:
    """What jobs run on: the GPU's MIG instances, or itself."""
    return gpu["mig_instances"] or [gpu]


def label(gpu: Document) -> str:
    return str(gpu["pci_bus_id"] if gpu["gpu"] is None else gpu["gpu"])


@dataclass(frozen=True)
class Report:
    status: int
    document: Document

    @property
    def gpus(self) -> list[Document]:
        return list(self.document["gpus"])

    @property
    def faults(self) -> list[str]:
        """Such as "GPU 1 and 3: gpu_lost"."""
        return self.document["summary"].split(SEPARATOR) if self.status == FAILED else []

    def why_not_drain(self, boot_grace: float) -> str:
        """Empty if what is wrong here is worth a drain. Exit status 1 alone doesn't say that."""
        if any(each["reason"] == "paused" for each in self.document["conditions"]):
            return "the exporter is paused"
        if not self.gpus:
            return "no NVIDIA GPU is known on this node"
        if not self.document["ready"]:
            return "the first poll is not over"
        if time.clock_gettime(time.CLOCK_BOOTTIME) < boot_grace:
            return "the node is still booting"
        return ""

    def awaits_probe(self, fault: str) -> bool:
        """A fault that only probes can find also vanishes when none has run, as after a restart."""
        if not _FOUND_BY_PROBES.search(fault):
            return False
        named = re.findall(r"[^\s,]+", fault.rpartition(": ")[0])
        if not named:  # the whole node's
            return not self.document["seen_by"].get("cuda")
        suspects = [gpu for gpu in self.gpus if label(gpu) in named or "more" in named]
        return not all(_passed(each["probe"]) for gpu in suspects for each in targets(gpu))


def _passed(probe: Document | None) -> bool:
    """An exclusive GPU gets no context, so there it is enough that CUDA starts."""
    return bool(probe and not probe["error"] and (probe["success"] or probe["skipped"] == "exclusive"))
