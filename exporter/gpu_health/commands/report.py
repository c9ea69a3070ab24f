"""`report`: checks this exporter against a real driver, and writes down what it found."""

from __future__ import annotations

import asyncio
import json
from pathlib import Path
from typing import cast

from gpu_health.commands.arguments import Parser
from gpu_health.commands.setup import Stage, stage
from gpu_health.commands.watching import watching
from gpu_health.config import loading
from gpu_health.errors import UserError
from gpu_health.launcher import Launcher
from gpu_health.model.status import Status
from gpu_health.outputs import field_report, status, terminal
from gpu_health.outputs.field_report import Document
from gpu_health.sources import nvidia_smi
from gpu_health.text import printable
from gpu_health.threads import in_background

_LONGEST_LOOK = 300.0
_BETWEEN_POLLS = 0.5  # rates and the slow readings come with the second


def run(argv: list[str], launcher: Launcher) -> int:
    parser = Parser("report", epilog="It probes as the daemon does, changes no GPU, and uses no network.")
    parser.add_argument("--output", type=Path, default=Path("gpu-report.json"), metavar="FILE",
                        help="Default: gpu-report.json.")  # fmt: skip
    loading.add_flags(parser, shown=False)
    arguments = parser.parse_args(argv)
    with stage(loading.load(arguments), launcher) as staged:
        report = asyncio.run(_gather(staged))
    try:
        arguments.output.write_text(json.dumps(report, indent=2) + "\n")
    except OSError as error:
        raise UserError(f"{printable(arguments.output)}: {error.strerror}") from None
    print(*map(terminal.line, field_report.summary(report)), *terminal.report(cast(Status, report)), sep="\n")
    print(f"\nWrote {printable(arguments.output)}. It holds the GPUs' UUIDs and serials, and the ids of their jobs.")
    return 0


async def _gather(staged: Stage) -> Document:
    async with watching(staged, _LONGEST_LOOK) as monitor:
        await asyncio.sleep(_BETWEEN_POLLS)
        await asyncio.gather(*(monitor.look(gpu.identity.address) for gpu in monitor.refresh().gpus if gpu.poll))
        snapshot = await monitor.publish()
    document = status.document(snapshot, staged.launcher.simulated)
    try:
        if snapshot.facts.paused or staged.demo:
            raise OSError("the real driver is to be left alone")
        theirs, problem = await in_background(lambda: nvidia_smi.ask(staged.settings.poll_timeout)), ""
    except OSError as error:
        theirs, problem = {}, printable(error.strerror or error)
    listed = (gpu for gpu in document["gpus"] if gpu["uuid"] in theirs)
    differences = {gpu["uuid"]: nvidia_smi.differences(dict(gpu), theirs[gpu["uuid"]]) for gpu in listed}
    return field_report.complete(document, differences, problem)
