"""`qualify`: a deep test of idle GPUs, as after a repair."""

from __future__ import annotations

import asyncio
import json
import time
from dataclasses import replace
from pathlib import Path

from gpu_health.children.launcher import Launcher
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
from gpu_health.qualify import run as session
from gpu_health.qualify.model import JudgedTarget, RunResult
from gpu_health.slurm import settings as hook_settings
from gpu_health.sources.host import process_started

_SECONDS, _DEMO_SECONDS = 60.0, 5.0
_DEMO = "This is a demo: the GPUs are simulated, and so are their speeds."
_POLL_INTERVAL = 0.5  # at most, so that a job is seen in time to give way


def run(argv: list[str], launcher: Launcher) -> int:
    parser = Parser(
        "qualify",
        epilog="It tests memory, transfers and arithmetic. It leaves alone a GPU that is in use or allocated, and a\n"
        "Slurm node that is not drained and empty, unless it runs in the job that has the GPUs.\n"
        "No real card has run it yet: its kernels have only run on a simulator.\n"
        "Exit status: 0 if each passed, even slowly; 1 if a GPU failed; 2 for bad flags; 3 if it can't tell.",
    )
    parser.add_gpus("Only these GPUs.", instances=True)
    parser.add_argument("--for", dest="seconds", type=checked(parse_timeout), metavar="DURATION",
                        help=f"How long the whole run takes; hours for a burn-in. Default: {_SECONDS:g}s.")  # fmt: skip
    parser.add_argument("--reserved", action="store_true",
                        help="On Kubernetes, without asking the kubelet: no other pod has these GPUs, because they "
                        "are this pod's or the node is drained. One that is in use is still left alone.")  # fmt: skip
    parser.add_format()
    parser.add_argument("--slurm.config", dest="slurm_file", type=Path, metavar="FILE",
                        help="The Slurm hooks' settings, for path, slurm-conf and numbering. "
                        f"Default: {hook_settings.usual_file()}.")  # fmt: skip
    loading.add_flags(parser, shown=False)
    arguments = parser.parse_args(argv)
    started, settings = process_started(), loading.load(arguments).model_copy(update={"owners_names": True})
    seconds = arguments.seconds or (_DEMO_SECONDS if settings.demo else _SECONDS)
    slurm, mistakes = hook_settings.load(arguments.slurm_file)
    if mistakes and not settings.demo:
        raise BadSetting(printable(mistakes[0], 1024))

    with set_up_node(settings, launcher, QUALIFY) as staged:
        if staged.demo:
            staged = staged._replace(settings=staged.demo.for_qualify(staged.settings))
        request = session.QualifyRequest(
            staged.settings,
            staged.launcher,
            slurm,
            staged.slurm_job,
            arguments.gpus,
            started,
            seconds,
            arguments.reserved,
        )
        outcome, judged = asyncio.run(_qualify(staged, request))
    if note := _DEMO if settings.demo else _overrun(outcome, request):
        outcome = replace(outcome, notes=(*outcome.notes, note))
    exit_status, headline = judge.conclude(outcome, judged)
    if arguments.format == "json":
        print(json.dumps(report.document(outcome, judged, headline, staged.launcher.simulated), indent=2))
    else:
        print(*report.text(outcome, judged, exit_status, headline), sep="\n")
    return exit_status


async def _qualify(staged: NodeSetup, request: session.QualifyRequest) -> tuple[RunResult, list[JudgedTarget]]:
    settings = staged.settings
    eager = settings.model_copy(update={"poll_interval": min(settings.poll_interval, _POLL_INTERVAL)})
    # Without persistence mode, NVML's first answers can take longer than a short run.
    for_nvml = max(settings.poll_timeout + 1, min(request.seconds / 2, settings.policy().first_call_timeout))
    async with watching(staged._replace(settings=eager), for_nvml, request.names) as monitor:
        start_up.end()
        try:
            if not monitor.settled:
                await monitor.last_word()
            return await session.qualify(monitor, request)
        except CannotTell as refusal:
            return RunResult(refusal=str(refusal)), []


def _overrun(outcome: RunResult, request: session.QualifyRequest) -> str:
    took = time.monotonic() - request.started
    if outcome.seconds:
        has_hung = bool(outcome.stuck) or any(trial.has_hung for trial in outcome.trials)
    else:
        has_hung = took > request.settings.poll_timeout
    if took <= request.seconds or not (outcome.seconds or has_hung):
        return ""
    why = "it waited for a driver that did not answer" if has_hung else "each pass must run at least once"
    return f"It took {duration(took)} and not {duration(request.seconds)}, since {why}."
