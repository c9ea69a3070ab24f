"""`clear` with no daemon. A result of `qualify` is the one fault that needs none, so it is the one that can end."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from gpu_health import selection
from gpu_health.commands.setup import Stage, stage
from gpu_health.commands.watching import watching
from gpu_health.config.settings import Settings
from gpu_health.control import qualify_results
from gpu_health.control.state_folder import StateFolder
from gpu_health.errors import UserError
from gpu_health.launcher import Launcher
from gpu_health.model.facts import Facts
from gpu_health.monitor.role import PROBE


def forget_results(settings: Settings, launcher: Launcher, names: Sequence[str]) -> int:
    """Returns how many stood against those GPUs. Raises OSError."""
    folder = StateFolder(settings.state_path)
    try:
        if not any(result.outcome in ("failed", "slow") for result in qualify_results.read(folder)):
            return 0
    except ValueError:  # `check` finds nothing in a damaged file either
        return 0
    with stage(settings, launcher, PROBE) as staged:
        facts = asyncio.run(_look(staged, names))
    if not any(gpu.identity.uuid for gpu in facts.gpus):
        raise UserError("there is no daemon, and NVML names no GPU; `check` says why")
    try:
        named = selection.pick([gpu.identity for gpu in facts.gpus], names)
    except LookupError as error:
        raise UserError(str(error)) from None
    gpus = (gpu for gpu in facts.gpus if not names or gpu.identity in named)
    numbers = {result.number for gpu in gpus for result in gpu.qualify_findings}
    return qualify_results.clear(folder, numbers) if numbers else 0


async def _look(staged: Stage, names: Sequence[str]) -> Facts:
    async with watching(staged, staged.settings.policy().first_call_timeout, names) as monitor:
        return monitor.refresh()
