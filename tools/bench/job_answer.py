"""Times `doctor --job` and `history` for a job on a simulated fleet. Exits 1 if either is too slow or wrong.

Each node is an address in 127.0.0.0/8 that serves the history of one of the demo's nodes. One node has the fault.
Slurm's commands are stand-ins that answer at once, and the job's log has 40 MB of training steps.
"""

import asyncio
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from gpu_health.client.history import read_whole
from gpu_health.history.query import Query
from gpu_health.simulator import demo_past
from gpu_health.simulator.demo import open_demo
from tools.bench.check_fleet import SILENT_ONE_IN, Node, prepare
from tools.bench.slurm_node.programs import Call, Programs

BUDGET = 5.0  # seconds, for 1,000 nodes
JOB = "4702"
_LOG_LINES = 640_000


def _answers() -> tuple[bytes, bytes]:
    """Returns the history of the node that failed, and of a node whose rank then got an Xid."""
    with open_demo() as demo:
        demo.with_past()
        faulty, other = (read_whole(demo.past_of(name), Query(JOB)) for name in (demo_past.THIS_NODE, "gpu03"))
    return json.dumps(faulty).encode(), json.dumps(other).encode()


def _table(call: Call, rows: list[dict[str, object]]) -> str:
    columns = [column.split(":0") for column in call.arguments[-1].removeprefix("--Format=").split(",")]
    return "".join("".join(f"{row.get(field, 'N/A')}{suffix}" for field, suffix in columns) + "\n" for row in rows)


def _slurm(folder: Path, addresses: list[str]) -> Programs:
    ended = int(time.time())
    job: dict[str, object] = {"JobID": JOB, "State": "FAILED", "NodeList": f"gpu[1-{len(addresses)}]"}
    job |= {"StartTime": ended - 86400, "EndTime": ended, "WorkDir": folder, "BatchFlag": 1}
    nodes: list[dict[str, object]] = [{"NodeList": f"gpu{n}", "NodeAddr": each} for n, each in enumerate(addresses, 1)]
    programs = {"squeue": lambda call: _table(call, [job]), "sinfo": lambda call: _table(call, nodes)}
    return Programs(folder / "bin", programs, print)


async def _time(command: list[str], folder: Path, runs: int, expected: tuple[str, int]) -> list[float]:
    seconds = []
    for _ in range(runs):
        began, path = time.monotonic(), {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}
        program = [sys.executable, "-m", "gpu_health", *command, f"--job={JOB}", "--format=json"]
        process = await asyncio.create_subprocess_exec(*program, stdout=asyncio.subprocess.PIPE, env=os.environ | path)
        answer = json.loads((await process.communicate())[0])
        seconds.append(time.monotonic() - began)
        found = answer["evidence"]["node"], sum(node["finding"] == "unknown" for node in answer["nodes"])
        if found != expected:
            sys.exit(f"{command[0]} found the faulty node and the number of silent nodes {found}, not {expected}")
    return seconds


async def _measure(count: int, has_silent_nodes: bool, runs: int, folder: Path) -> dict[str, list[float]]:
    """Serves the nodes, and returns the seconds that each run of each command took."""
    faulty, other = _answers()
    addresses = [f"127.77.{place // 250}.{place % 250 + 1}" for place in range(count)]
    documents = [None if has_silent_nodes and n % SILENT_ONE_IN == 99 else other for n in range(count)]
    documents[-1], port, servers = faulty, 0, []
    for address, document in zip(addresses, documents, strict=True):
        serve = lambda document=document: Node(document)  # noqa: E731
        servers.append(await asyncio.get_running_loop().create_server(serve, address, port))
        port = servers[0].sockets[0].getsockname()[1]
    (folder / "nodes").write_text("\n".join(addresses))
    steps = (
        f"step {step} loss {1 / (step + 1):.6f} lr 3e-4 grad_norm 1.23 tokens/s 123456\n" for step in range(_LOG_LINES)
    )
    (folder / f"slurm-{JOB}.out").write_text("".join(steps) + demo_past.JOBS[JOB].log)
    slurm, url, silent = _slurm(folder, addresses), f"--nodes.url={{}}:{port}", documents.count(None)
    try:
        return {
            "doctor --job": await _time(["doctor", url], folder, runs, (f"gpu{count}", silent)),
            "history": await _time(
                ["history", url, f"--nodes.file={folder}/nodes"], folder, runs, (addresses[-1], silent)
            ),
        }
    finally:
        slurm.close()
        for server in servers:
            server.close()


def main() -> int:
    arguments = prepare(__doc__)
    missed = False
    for name, has_silent_nodes in {"all answer": False, "one in 100 never answers": True}.items():
        with tempfile.TemporaryDirectory() as path:
            timings = asyncio.run(_measure(arguments.nodes, has_silent_nodes, arguments.runs, Path(path)))
        for command, seconds in timings.items():
            print(f"{command}, {name}: median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s")
            missed |= statistics.median(seconds) > BUDGET * max(1, arguments.nodes / 1000)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
