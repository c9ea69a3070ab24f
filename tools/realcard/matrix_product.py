"""python -m tools.realcard.matrix_product: multiplies large matrices with PyTorch, as training does.

The machine's own Python runs it. It stops between two products as soon as its standard input closes.
"""

from __future__ import annotations

import importlib
import time

from tools.realcard.serving import has_next_command, serve

_BATCH = 16  # products between two waits


class MatrixProduct:
    def load(self) -> dict[str, object]:
        """It makes no context."""
        self._torch = torch = importlib.import_module("torch")
        return {"version": str(torch.__version__), "cuda_version": torch.version.cuda}

    def start(self, device: str, size: int) -> None:
        """The numbers are random, since zeros draw far less power."""
        self._size = size
        self._matrices = [self._torch.randn(size, size, device=device, dtype=self._torch.float16) for _ in range(3)]
        self._multiply(1)

    def run(self) -> dict[str, float]:
        """Until the next command."""
        began, products = time.perf_counter(), 0
        while not (products and has_next_command()):
            self._multiply(_BATCH)
            products += _BATCH
        return {"operations_per_second": 2 * self._size**3 * products / (time.perf_counter() - began)}

    def rest(self) -> None:
        """Ends a run."""

    def _multiply(self, times: int) -> None:
        left, right, result = self._matrices
        for _ in range(times):
            self._torch.matmul(left, right, out=result)
        result[0, 0].item()  # waits for the GPU


if __name__ == "__main__":
    serve(MatrixProduct())
