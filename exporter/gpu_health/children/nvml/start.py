"""The worker's entry point. It keeps pynvml from loading `ctypes.util`, which pynvml imports but never uses.

`ctypes.util` imports `subprocess`, `tempfile` and two compression libraries, which would waste the worker's memory.
"""

import sys
import types


def _find_library(name: str) -> str | None:
    """Calls the real `ctypes.util.find_library`, in case a later version of pynvml does use it."""
    from ctypes.util import find_library

    return find_library(name)


def main() -> None:
    stand_in = sys.modules["ctypes.util"] = types.ModuleType("ctypes.util")
    vars(stand_in)["find_library"] = _find_library
    import pynvml  # noqa: F401

    del sys.modules["ctypes.util"]
    from gpu_health.children.nvml.main import main as run_worker

    run_worker()
