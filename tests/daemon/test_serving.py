"""The serving loop that the daemon and the controller share: its signals and exit statuses."""

import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, signal
from types import SimpleNamespace
from gpu_health.config.values import Address
from gpu_health.web import serving

serving.handle_signals_during_start()
{during_start}
service = serving.WebService(SimpleNamespace(web_listen_address=[Address("127.0.0.1", 0)], web_config_file=None))
service.listen()

async def work():
    {while_serving}
    await asyncio.Future()

async def main():
    service.start_serving(routes=None)
    print("served")
    await service.work_until_stopped(work())

raise SystemExit(service.run(main))
"""


@pytest.mark.parametrize(
    ("during_start", "while_serving", "status", "output"),
    [
        ("signal.raise_signal(signal.SIGTERM)", "pass", 0, ""),
        ("signal.raise_signal(signal.SIGHUP)", "signal.raise_signal(signal.SIGTERM)", 0, "served\n"),
        ("pass", "signal.raise_signal(signal.SIGINT)", 0, "served\n"),
        ("pass", "raise RuntimeError", 1, "served\n"),
    ],
)
def test_how_a_service_ends(during_start, while_serving, status, output):
    program = PROGRAM.format(during_start=during_start, while_serving=while_serving)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stdout) == (status, output)
    assert ("stopping because of an internal error" in done.stderr) == (status == 1)
