"""`check` and `probe` without a daemon: their own poll, kernel log and probes."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence

from gpu_health.commands.setup import Stage, stage
from gpu_health.commands.watching import watching
from gpu_health.config.settings import Settings
from gpu_health.launcher import Launcher
from gpu_health.model.facts import Claim
from gpu_health.model.status import Outcome, Status
from gpu_health.monitor.role import PROBE
from gpu_health.outputs import status


def take_look(settings: Settings, launcher: Launcher, names: list[str], deadline: float) -> tuple[Status, bool]:
    """The status document, and whether the probes were done in time."""

    async def look(staged: Stage) -> tuple[Status, bool]:
        async with watching(staged, deadline - time.monotonic(), names) as monitor:
            snapshot = await monitor.last_word()
            complete = monitor.has_probed and "kmsg" in snapshot.facts.sources
            return status.document(snapshot, staged.launcher.simulated), complete

    # The report stays on this node, so it may name users and processes.
    with stage(settings.model_copy(update={"owners_names": True}), launcher) as staged:
        return asyncio.run(look(staged))


def probe_alone(
    settings: Settings, launcher: Launcher, names: Sequence[str], claim: Claim, deadline: float
) -> tuple[Status, dict[str, Outcome], list[int]]:
    """The status document, each probe's outcome, and the pids of the probes that won't end."""

    async def probe(staged: Stage) -> tuple[Status, dict[str, Outcome], list[int]]:
        async with watching(staged, deadline - time.monotonic(), names) as monitor:
            answer, _ = await monitor.probe(names, claim, deadline)
            return status.document(await monitor.last_word(), staged.launcher.simulated), *answer

    with stage(settings.model_copy(update={"owners_names": True}), launcher, PROBE) as staged:
        return asyncio.run(probe(staged))
