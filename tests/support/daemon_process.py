"""The exporter as a process on loopback, and what its pages say."""

import contextlib
import http.client
import os
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from gpu_health.simulator.node import SimulatedNode

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 60.0

T = TypeVar("T")


def until(read: Callable[[], T | None], what: str, within: float = PATIENCE, every: float = 0.02) -> T:
    """The first true result of `read`."""
    deadline = time.monotonic() + within
    while not (result := read()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {within:.0f} s for {what}")
        time.sleep(every)
    return result


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def get(port: int, path: str) -> tuple[int, bytes]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read()


def paths_of(node: SimulatedNode) -> list[str]:
    return [
        f"--kmsg.path={node.kmsg}",
        f"--path.procfs={node.procfs}",
        f"--path.sysfs={node.sysfs}",
        f"--state.dir={node.folder / 'state'}",
    ]


class Daemon:
    """Runs `python -m ARGUMENTS`, and returns once its port is open."""

    def __init__(self, arguments: Sequence[str], log: Path, environment: Mapping[str, str] = {}) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("GPU_HEALTH_")}
        self.port = 0
        self.process = subprocess.Popen(
            [sys.executable, "-m", *arguments, "--web.listen-address=127.0.0.1:0"],
            cwd=ROOT,
            env={**inherited, **environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self.pid = self.process.pid
        self._copier = threading.Thread(target=self._copy_log, args=[log], daemon=True)
        self._copier.start()
        try:
            until(lambda: self.port or not self._copier.is_alive(), "the daemon's port", every=0.005)
        finally:
            if not self.port:
                self.kill()
        if not self.port:
            raise RuntimeError(f"the daemon did not start: {log.read_text(errors='replace')[-2000:]}")

    def _copy_log(self, log: Path) -> None:
        assert self.process.stdout
        with self.process.stdout as lines, log.open("ab", buffering=0) as file:
            for line in lines:
                file.write(line)
                if not self.port and (url := re.search(rb"http://127\.0\.0\.1:(\d+)/", line)):
                    self.port = int(url[1])

    def wait_until_ready(self) -> None:
        until(lambda: get(self.port, "/-/ready")[0] == 200, "the first verdict", every=0.01)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self._copier.join(PATIENCE)
