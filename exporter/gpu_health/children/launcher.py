"""Says which code each kind of child process runs."""

from collections.abc import Mapping
from typing import NamedTuple


class Launcher(NamedTuple):
    """The entry points of the child processes, each as `module:function`, and their extra environment variables.

    The simulator has its own entry points, which use simulated NVML and CUDA libraries.
    """

    worker: str = "gpu_health.children.nvml.start:main"
    probe: str = "gpu_health.children.probe.main:main"
    environment: Mapping[str, str] = {}
    simulated: bool = False
    stress: str = "gpu_health.children.stress.main:main"
