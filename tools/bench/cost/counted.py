"""Counts calls to the simulator's NVML, by adding one byte to a file for each call about a GPU.

The peer's interpreter imports this module too.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

from gpu_health.simulator.nvml_library import NvmlLibrary

TALLY_VARIABLE = "BENCH_TALLY_FILE"


class CountedLibrary:
    def __init__(self) -> None:
        self._library = NvmlLibrary()
        self._tally = os.open(os.environ[TALLY_VARIABLE], os.O_WRONLY | os.O_APPEND)

    def __getattr__(self, symbol: str) -> Callable[..., Any]:
        function = getattr(self._library, symbol)
        return functools.partial(self._count, function) if symbol.startswith(("nvmlDevice", "nvmlGpm")) else function

    def _count(self, function: Callable[..., Any], *arguments: object) -> Any:
        os.write(self._tally, b".")
        return function(*arguments)


def worker() -> None:
    from gpu_health.children.nvml.main import main

    main(CountedLibrary())
