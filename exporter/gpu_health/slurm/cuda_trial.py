"""Starts CUDA from the Prolog itself, for the GPUs about which the exporter can't tell.

The Prolog stands where the job will stand, and needs neither NVML nor the daemon. So the job would get the same error.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence

from gpu_health.children.launcher import Launcher
from gpu_health.model.facts import ProbeFailure
from gpu_health.slurm.job import Trial
from gpu_health.sources.cuda import Probe, pinned_environment
from gpu_health.status.findings import Finding
from gpu_health.verdict import cuda_rules, probe_safety

_BUSY_OR_OUT_OF_MEMORY = (46, 2)  # These errors of CUDA show that something uses the GPU, and not that it is broken.


def run(
    trials: Sequence[Trial], launcher: Launcher, timeout: float, deadline: float, warn: Callable[[str], None]
) -> list[Finding]:
    """Makes the trials, and returns a finding if one of them shows that the job would die.

    All trials run side by side first. A failure counts only if it happens again when the trial runs alone.
    """

    async def find_failure() -> list[Finding]:
        failures = await asyncio.gather(*(_try(trial, launcher, timeout, deadline) for trial in trials))
        for trial, first in zip(trials, failures, strict=True):
            if not first or time.monotonic() >= deadline:
                continue
            is_certain = first.error == "wrong_result"
            if failure := first if is_certain else await _try(trial, launcher, timeout, deadline, earlier=first):
                warn(f"CUDA does not work on {trial.uuid or 'this node'}: {cuda_rules.describe(failure)}")
                return [Finding("probe_failed" if trial.card else "cuda_init_failed", trial.card)]
        return []

    return asyncio.run(find_failure())


async def _try(
    trial: Trial, launcher: Launcher, timeout: float, deadline: float, earlier: ProbeFailure | None = None
) -> ProbeFailure | None:
    """Runs one probe, and returns its failure if that would end a job too.

    If the deadline comes first, the probe shows nothing new, and the failure of the `earlier` try stands.
    """
    try:
        probe = Probe(launcher, pinned_environment(trial.uuid or None), timeout)
    except OSError:  # The node is out of memory or processes, which is not a GPU's fault.
        return None
    try:
        await asyncio.wait_for(_run_steps(probe, trial), deadline - time.monotonic())
    except asyncio.TimeoutError:
        return earlier
    finally:
        await probe.child.ended()
    failure = probe.failure
    if not failure or probe_safety.is_obstacle(failure) or failure.code in _BUSY_OR_OUT_OF_MEMORY:
        return None
    return failure


async def _run_steps(probe: Probe, trial: Trial) -> None:
    if await probe.list_devices() and trial.makes_context and probe.devices:
        await probe.exercise(0)
