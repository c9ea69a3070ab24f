"""The command line of `qualify`, which tests idle GPUs in depth, for example after a repair."""

from __future__ import annotations

import json
import time
from dataclasses import replace
from pathlib import Path

from gpu_health.children.launcher import Launcher
from gpu_health.client import suspension
from gpu_health.client.local import watching
from gpu_health.client.setup import NodeSetup, set_up_node
from gpu_health.common import start_up
from gpu_health.common.errors import BadSetting, CannotTell
from gpu_health.common.text import duration, printable
from gpu_health.config import loading
from gpu_health.config.arguments import Parser, checked
from gpu_health.config.values import parse_timeout
from gpu_health.monitor.role import QUALIFY
from gpu_health.qualify import judge, report
from gpu_health.qualify.model import JudgedTarget, RunResult
from gpu_health.qualify.run import QualifyRequest, qualify
from gpu_health.slurm import settings as hook_settings
from gpu_health.sources.host import process_started

_SECONDS, _DEMO_SECONDS = 60.0, 5.0
_DEMO = "This is a demo: the GPUs are simulated, and so are their speeds."
_POLL_INTERVAL = 0.5  # the most seconds between two polls, so that a new job is seen in time to stop the test


def run(argv: list[str], launcher: Launcher) -> int:
    parser = Parser(
        "qualify",
        epilog="qualify tests memory, transfers and arithmetic, and watches the error counters and links.\n"
        "It skips a GPU that is in use or allocated.\n"
        "Under Slurm, it runs only on a node that is drained and empty, or inside the job that has the GPUs.\n"
        "It has run on one real card, a healthy H200. It has found only simulated faults.\n"
        "Exit status: 0 if every GPU passed or is only slow; 1 if a GPU failed; 2 for bad flags; 3 if it can't tell.",
    )
    parser.add_gpus("Only these GPUs.", instances=True)
    parser.add_argument("--for", dest="seconds", type=checked(parse_timeout), metavar="DURATION",
                        help=f"Length of the whole run. Use hours for a burn-in. Default: {_SECONDS:g}s.")  # fmt: skip
    parser.add_argument("--reserved", action="store_true",
                        help="On Kubernetes, do not ask the kubelet. You promise that the GPUs belong to this pod, or "
                        "that the node is drained. A GPU that is in use is still skipped.")  # fmt: skip
    parser.add_format()
    parser.add_argument("--slurm.config", dest="slurm_file", type=Path, metavar="FILE",
                        help="The Slurm hooks' settings file. Only path, slurm-conf and numbering are used. "
                        f"Default: {hook_settings.usual_file()}.")  # fmt: skip
    loading.add_flags(parser, shown=False)
    arguments = parser.parse_args(argv)
    started, settings = process_started(), loading.load(arguments).model_copy(update={"owners_names": True})
    seconds = arguments.seconds or (_DEMO_SECONDS if settings.demo else _SECONDS)
    slurm, mistakes = hook_settings.load(arguments.slurm_file)
    if mistakes and not settings.demo:
        raise BadSetting(printable(mistakes[0], 1024))

    with set_up_node(settings, launcher, QUALIFY) as node:
        if node.demo:
            node = node._replace(settings=node.demo.for_qualify(node.settings))
        request = QualifyRequest(
            node.settings,
            node.launcher,
            slurm,
            node.slurm_job,
            arguments.gpus,
            started,
            seconds,
            arguments.reserved,
        )
        outcome, judged = suspension.run(lambda: _qualify(node, request), may_repeat=False)
    if note := _DEMO if settings.demo else _overrun_note(outcome, request):
        outcome = replace(outcome, notes=(*outcome.notes, note))
    exit_status, headline = judge.conclude(outcome, judged)
    if arguments.format == "json":
        print(json.dumps(report.document(outcome, judged, headline, node.launcher.simulated), indent=2))
    else:
        print(*report.text(outcome, judged, exit_status, headline), sep="\n")
    return exit_status


async def _qualify(node: NodeSetup, request: QualifyRequest) -> tuple[RunResult, list[JudgedTarget]]:
    settings = node.settings
    fast_polling = settings.model_copy(update={"poll_interval": min(settings.poll_interval, _POLL_INTERVAL)})
    # Without persistence mode, NVML's first answers can take longer than a short run.
    for_nvml = max(settings.poll_timeout + 1, min(request.seconds / 2, settings.policy().first_call_timeout))
    async with watching(node._replace(settings=fast_polling), for_nvml, request.names) as monitor:
        start_up.end()
        try:
            if not monitor.is_complete:
                await monitor.final_snapshot()
            return await qualify(monitor, request)
        except CannotTell as refusal:
            return RunResult(refusal=str(refusal)), []


def _overrun_note(outcome: RunResult, request: QualifyRequest) -> str:
    """Returns a note that says why the run took longer than --for, or "" if no note is needed."""
    took = time.monotonic() - request.started
    if outcome.seconds:
        has_hung = bool(outcome.stuck) or any(target.has_hung for target in outcome.targets)
    else:
        has_hung = took > request.settings.poll_timeout
    if took <= request.seconds or not (outcome.seconds or has_hung):
        return ""
    why = "it waited for a driver that did not answer" if has_hung else "each part of the test must run at least once"
    return f"The run took {duration(took)} instead of {duration(request.seconds)}, because {why}."
