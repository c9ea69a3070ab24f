"""Entry points for the child of `qualify` on a simulated node, each with one thing wrong in our own code."""

from gpu_health.simulator import children
from gpu_health.stress import compute, compute_kernels, main, memory_kernels


def little_work():
    """Nothing is wrong with this one. It is for tests of what goes on around the kernels."""
    compute._BLOCKS_PER_MULTIPROCESSOR, compute._THREADS = 1, 2
    children.stress()


def blind_check():
    memory_kernels.SOURCE = memory_kernels.SOURCE.replace("@%skip bra done", "bra done")
    children.stress()


def kernel_without_results():
    compute_kernels.SOURCE = compute_kernels.SOURCE.replace("again:", "ret;\nagain:")
    children.stress()


def bug():
    main.Passes.memory = lambda *_: {}["slip"]
    children.stress()


def malformed_answer():
    main.Passes.open = lambda *_: {"held": "much"}
    children.stress()
