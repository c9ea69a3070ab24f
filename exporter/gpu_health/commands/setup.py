"""Gets a command that watches a node going: on the real one, or on the demo's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from gpu_health.launcher import Launcher
from gpu_health.settings import Settings

if TYPE_CHECKING:
    from gpu_health.simulator.demo import Demo


class Stage(NamedTuple):
    settings: Settings
    launcher: Launcher
    demo: Demo | None = None


@contextlib.contextmanager
def stage(settings: Settings, launcher: Launcher) -> Iterator[Stage]:
    if not settings.demo:
        yield Stage(settings, launcher)
        return
    from gpu_health.simulator.demo import open_demo

    with open_demo() as demo:
        yield Stage(demo.adapt(settings), demo.node.launcher(), demo)
