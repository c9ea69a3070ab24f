"""Times `check` on a simulated fleet. Exits 1 if `check` is too slow or gives a wrong result.

Each node is an address in 127.0.0.0/8 that serves the real daemon's status document for eight simulated GPUs.
"""

import argparse
import asyncio
import json
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from gpu_health.simulator.node import SimulatedNode
from tests.support.daemon_process import Daemon, get, paths_of

BUDGET = 10.0  # seconds, for 1,000 nodes
MAX_NODES = 5000
SICK_ONE_IN, SILENT_ONE_IN = 20, 100


def status_document(folder: Path, sick: bool) -> bytes:
    """Runs the daemon on a busy simulated node, and returns its status document."""
    node = SimulatedNode(folder)
    node.process(40001, "python", "0::/system.slice/slurmstepd.scope/job_77/step_0/user/task_0")
    for slot in range(8):
        node.run(slot, 40001, 60_000)
    if sick:
        node.log(node.xid_line(3, 95))
    daemon = Daemon(["gpu_health.simulator", str(folder), *paths_of(node)], folder / "log")
    try:
        daemon.wait_until_ready()
        return get(daemon.port, "/status.json")[1]
    finally:
        daemon.kill()


class Node(asyncio.Protocol):
    """Answers every HTTP request with one document. A node without a document never answers."""

    def __init__(self, document: bytes | None) -> None:
        self._document = document

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        if self._document and data.endswith(b"\r\n\r\n"):
            self._transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(self._document))
            self._transport.write(self._document)


async def measure(states: list[str], documents: dict[str, bytes], runs: int, nodes_file: Path) -> list[float]:
    """Serves one node for each state, and returns the seconds that each run of `check` took."""
    servers = [
        await asyncio.get_running_loop().create_server(
            lambda state=state: Node(documents.get(state)),  # type: ignore[misc]
            f"127.77.{place // 250}.{place % 250 + 1}",
            0,
        )
        for place, state in enumerate(states)
    ]
    nodes_file.write_text("".join("{}:{}\n".format(*server.sockets[0].getsockname()) for server in servers))
    seconds = []
    for _ in range(runs):
        began = time.monotonic()
        command = ["-m", "gpu_health", "check", f"--nodes.file={nodes_file}", "--format=json"]
        check = await asyncio.create_subprocess_exec(sys.executable, *command, stdout=asyncio.subprocess.PIPE)
        output, _ = await check.communicate()
        seconds.append(time.monotonic() - began)
        if (found := Counter(row["state"] for row in json.loads(output)["nodes"])) != Counter(states):
            sys.exit(f"check found {dict(found)}, but the fleet has {dict(Counter(states))}")
    for server in servers:
        server.close()
    return seconds


def prepare(description: str | None) -> argparse.Namespace:
    """Returns the options of a benchmark that serves many nodes, and allows this process enough open files for them."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--nodes", type=int, default=1000, help=f"The number of nodes, at most {MAX_NODES}. Default: 1000."
    )
    parser.add_argument("--runs", type=int, choices=range(1, 10), default=3)
    arguments = parser.parse_args()
    if not 1 <= arguments.nodes <= MAX_NODES:
        parser.error(f"--nodes: expected 1 to {MAX_NODES}")
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Each node needs a listening socket.
    return arguments


def main() -> int:
    arguments = prepare(__doc__)
    answering = ["ready" if place % SICK_ONE_IN else "unavailable" for place in range(arguments.nodes)]
    some_silent = ["unreachable" if place % SILENT_ONE_IN == 99 else state for place, state in enumerate(answering)]
    missed = False
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        documents = {state: status_document(folder / state, state != "ready") for state in ("ready", "unavailable")}
        print(f"{arguments.nodes} nodes, with a document of {len(documents['ready']) / 1024:.0f} KiB each")
        for name, states in {"all answer": answering, "one in 100 never answers": some_silent}.items():
            cpu_before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            seconds = asyncio.run(measure(states, documents, arguments.runs, folder / "nodes"))
            median = statistics.median(seconds)
            cpu = (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before) / len(seconds)
            print(f"{name}: median {median:.2f} s, worst {max(seconds):.2f} s, {cpu:.2f} s of CPU")
            missed |= median > BUDGET * max(1, arguments.nodes / 1000)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
