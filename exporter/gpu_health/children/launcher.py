"""What the children run."""

from collections.abc import Mapping
from typing import NamedTuple


class Launcher(NamedTuple):
    """Their entry points, as `module:function`. The simulator has its own, which bring its libraries."""

    worker: str = "gpu_health.children.nvml.start:main"
    probe: str = "gpu_health.children.probe.main:main"
    environment: Mapping[str, str] = {}
    simulated: bool = False
    stress: str = "gpu_health.children.stress.main:main"
