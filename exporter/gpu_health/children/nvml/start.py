"""The worker's entry point. It loads pynvml without `ctypes.util`, which pynvml imports and never uses.

That module brings `subprocess`, `tempfile` and two compression libraries, which the worker would keep for its life.
"""

import sys
import types


def _find_library(name: str) -> str | None:
    """For a later pynvml that does use it."""
    from ctypes.util import find_library

    return find_library(name)


def main() -> None:
    stand_in = sys.modules["ctypes.util"] = types.ModuleType("ctypes.util")
    vars(stand_in)["find_library"] = _find_library
    import pynvml  # noqa: F401

    del sys.modules["ctypes.util"]
    from gpu_health.children.nvml.main import main as run_worker

    run_worker()
