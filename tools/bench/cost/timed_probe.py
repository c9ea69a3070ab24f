"""Runs the real probe on the simulator, and prints how many seconds the probe spent in the simulator.

This module imports nothing else, because other imports would add to the measured time.
"""

import os
import time

from gpu_health.children.probe import main as probe


def main() -> None:
    began, spent = time.monotonic(), 0.0
    from collections.abc import Callable

    from gpu_health.simulator.cuda_library import CudaLibrary

    class Timed(CudaLibrary):
        def _guarded(self, symbol: str) -> Callable[..., int]:
            call = super()._guarded(symbol)

            def timed(*arguments: object) -> int:
                nonlocal spent
                entered = time.monotonic()
                code = call(*arguments)
                spent += time.monotonic() - entered
                if symbol == "cuCtxDestroy_v2":  # This is the last call that a probe makes.
                    os.write(1, f"{spent}\n".encode())
                return code

            return timed

    library = Timed()
    spent = time.monotonic() - began
    probe.main(library)
