"""Entry points for the child of `qualify` on a simulated node, each with one thing wrong in our own code."""

from gpu_health.simulator import children
from gpu_health.stress import compute_kernels, main, memory_kernels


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
