"""The `report` command, which tests the exporter against a real driver and writes the result to a file.

A user with a real card can send this file to the maintainers. It shows what the driver answered, and where nvidia-smi
gives different values.
"""

from __future__ import annotations

import asyncio
import json
import platform
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from gpu_health.children.launcher import Launcher
from gpu_health.client import suspension
from gpu_health.client.local import watching
from gpu_health.client.setup import NodeSetup, set_up_node
from gpu_health.common.errors import UserError
from gpu_health.common.text import printable
from gpu_health.common.threads import in_background
from gpu_health.config import loading
from gpu_health.config.arguments import Parser
from gpu_health.model.readings import READINGS
from gpu_health.model.status import Status
from gpu_health.outputs import status_document, terminal
from gpu_health.sources import nvidia_smi

Document = dict[str, Any]  # the status document, with the report's extra keys
_FIRST_POLL_TIMEOUT = 300.0
_BETWEEN_POLLS = 0.5  # Rates and slow readings are available only from the second poll.


def build_report(document: Status, differences: Mapping[str, list[Document]], smi_problem: str) -> Document:
    """Adds the system's versions, the absent readings and the differences from nvidia-smi to a status document."""
    served = [row.key for row in READINGS if row.metric.startswith("gpu_")]
    gpus = [
        {
            **gpu,
            "absent_readings": [key for key in served if key not in gpu["telemetry"]],
            "differs_from_nvidia_smi": differences.get(gpu["uuid"]),
        }
        for gpu in document["gpus"]
    ]
    system = {
        "kernel": platform.release(),
        "machine": platform.machine(),
        "python": platform.python_version(),
    }
    return {**document, "system": system, "nvidia_smi_problem": smi_problem, "gpus": gpus}


def summary(report: Document) -> Iterator[str]:
    """Yields the lines that the command prints about each GPU's readings and probes."""
    for gpu in report["gpus"]:
        differing = gpu["differs_from_nvidia_smi"]
        fields = "not compared" if differing is None else ", ".join(each["field"] for each in differing) or "nothing"
        yield f"{gpu['pci_bus_id']} {gpu['name']}: {len(gpu['telemetry'])} readings"
        yield f"  differs from nvidia-smi in: {fields}"
        for device in (gpu, *gpu["mig_instances"]):
            if seconds := (device["probe"] or {}).get("seconds"):
                yield "  probe: " + ", ".join(f"{phase} {1000 * each:.0f} ms" for phase, each in seconds.items())
    if report["nvidia_smi_problem"]:
        yield f"nvidia-smi could not be asked: {report['nvidia_smi_problem']}"


def run(argv: list[str], launcher: Launcher) -> int:
    parser = Parser("report", epilog="It probes the GPUs as the daemon does. It changes no GPU and uses no network.")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.json"), metavar="FILE",
                        help="The file to write. Default: gpu-report.json.")  # fmt: skip
    loading.add_flags(parser, shown=False)
    arguments = parser.parse_args(argv)
    with set_up_node(loading.load(arguments), launcher) as node_setup:
        report = suspension.run(lambda: _gather(node_setup))
    try:
        arguments.output.write_text(json.dumps(report, indent=2) + "\n")
    except OSError as error:
        raise UserError(f"{printable(arguments.output)}: {error.strerror}") from None
    print(*map(terminal.line, summary(report)), *terminal.report(cast(Status, report)), sep="\n")
    print(
        f"\nWrote {printable(arguments.output)}. It contains the GPUs' UUIDs and serial numbers, and their jobs' ids."
    )
    return 0


async def _gather(node_setup: NodeSetup) -> Document:
    async with watching(node_setup, _FIRST_POLL_TIMEOUT) as monitor:
        await asyncio.sleep(_BETWEEN_POLLS)
        await asyncio.gather(*(monitor.poll_now(gpu.identity.address) for gpu in monitor.refresh().gpus if gpu.poll))
        snapshot = await monitor.publish()
    document = status_document.document(snapshot, node_setup.launcher.simulated)
    try:
        if snapshot.facts.paused or node_setup.demo:
            raise OSError("it uses the real driver, which is not allowed during a pause or a demo")
        smi_readings, problem = await in_background(lambda: nvidia_smi.ask(node_setup.settings.poll_timeout)), ""
    except OSError as error:
        smi_readings, problem = {}, printable(error.strerror or error)
    listed = (gpu for gpu in document["gpus"] if gpu["uuid"] in smi_readings)
    differences = {gpu["uuid"]: nvidia_smi.differences(dict(gpu), smi_readings[gpu["uuid"]]) for gpu in listed}
    return build_report(document, differences, problem)
