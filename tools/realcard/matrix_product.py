"""A helper process that multiplies large matrices with PyTorch, as a training job does.

It runs on the machine's own Python, which has PyTorch. When its standard input closes, it stops between two products.
"""

from __future__ import annotations

import importlib
import time

from tools.realcard.serving import has_next_command, serve

_BATCH = 16  # the number of products to queue before waiting for the GPU


class MatrixProduct:
    """The commands that the step `torch-power` sends to this process."""

    def load(self) -> dict[str, object]:
        """Imports PyTorch without making a context, and returns its version."""
        self._torch = torch = importlib.import_module("torch")
        return {"version": str(torch.__version__), "cuda_version": torch.version.cuda}

    def start(self, device: str, size: int) -> None:
        """Makes the matrices. They hold random numbers, because multiplying zeros draws far less power."""
        self._size = size
        self._matrices = [self._torch.randn(size, size, device=device, dtype=self._torch.float16) for _ in range(3)]
        self._multiply(1)

    def run(self) -> dict[str, float]:
        """Multiplies the matrices until the next command arrives, and returns the speed."""
        began, products = time.perf_counter(), 0
        while not (products and has_next_command()):
            self._multiply(_BATCH)
            products += _BATCH
        return {"operations_per_second": 2 * self._size**3 * products / (time.perf_counter() - began)}

    def rest(self) -> None:
        """Does nothing. The kit sends this command to end `run`."""

    def _multiply(self, times: int) -> None:
        left, right, result = self._matrices
        for _ in range(times):
            self._torch.matmul(left, right, out=result)
        result[0, 0].item()  # Reading a value waits for the GPU to finish.


if __name__ == "__main__":
    serve(MatrixProduct())
