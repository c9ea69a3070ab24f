"""Lets the daemon and the commands take turns on a device, so that their probes do not make each other fail."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from pathlib import Path

from gpu_health.common import locks


@contextlib.asynccontextmanager
async def turn_on(uuid: str, state_folder: Path, timeout: float) -> AsyncIterator[None]:
    """Waits for the device's lock, and holds it for the block.

    Any process can take the lock, and a probe can hang, so after the timeout the caller goes ahead without it.
    """
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as held:
        while not locks.try_device_lock(held, "gpu-health", state_folder, uuid) and time.monotonic() < deadline:
            await asyncio.sleep(locks.RETRY_INTERVAL)
        yield
