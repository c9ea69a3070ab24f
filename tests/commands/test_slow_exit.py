"""A real probe takes time to exit after its result. A command must not then wait for the next poll."""

import asyncio

import pytest

from gpu_health.config import loading
from gpu_health.config.arguments import Parser
from gpu_health.monitor import monitor
from gpu_health.monitor.role import CHECK
from gpu_health.state.folder import StateFolder
from rig import PATIENCE


@pytest.mark.slow
def test_a_snapshot_follows_the_exit_of_the_last_probe(make_node, monkeypatch):
    node = make_node(1)
    node.fail(None, exit=0.2)
    loading.add_flags(parser := Parser("check"), shown=False)
    settings = loading.load(parser.parse_args([*node.paths(), "--poll.interval=10m"]))
    monkeypatch.setattr(monitor, "_LONGEST_TIME_WITHOUT_SNAPSHOT", 600)

    async def first_complete_snapshot():
        complete = asyncio.Queue()

        def on_snapshot(snapshot):
            if watcher.is_complete:
                complete.put_nowait(snapshot)

        watcher = monitor.Monitor(settings, node.launcher(), StateFolder(settings.state_path), on_snapshot, CHECK)
        running = asyncio.create_task(watcher.run())
        try:
            return await asyncio.wait_for(complete.get(), PATIENCE)
        finally:
            running.cancel()
            await watcher.close()

    assert [gpu.state for gpu in asyncio.run(first_complete_snapshot()).verdict.gpus] == ["ready"]
    assert len(node.journal("launch")) == 1
