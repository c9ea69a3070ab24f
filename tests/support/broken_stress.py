"""Entry points for the child of `qualify` on a simulated node, each with one thing wrong in our own code."""

from gpu_health.children.stress import compute, kernels, main
from gpu_health.simulator import children


def little_work():
    """Nothing is wrong with this one. It is for tests of what goes on around the kernels."""
    compute._BLOCKS_PER_MULTIPROCESSOR, compute._THREADS = 1, 2
    children.stress()


def blind_check():
    kernels.MEMORY_SOURCE = kernels.MEMORY_SOURCE.replace("@%skip bra done", "bra done")
    children.stress()


def kernel_without_results():
    kernels.SCALAR_SOURCE = kernels.SCALAR_SOURCE.replace("again:", "ret;\nagain:")
    children.stress()


def bug():
    main.Passes.memory = lambda *_: {}["slip"]
    children.stress()


def malformed_answer():
    main.Passes.open = lambda *_: {"held": "much"}
    children.stress()
