"""The `doctor` command, which explains why CUDA work fails, or would fail, in the environment where it is run."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import functools
import json
import os
import re
import shutil
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace

from gpu_health.children.launcher import Launcher
from gpu_health.client import suspension
from gpu_health.client.local import watching
from gpu_health.client.setup import NodeSetup, set_up_node
from gpu_health.common.errors import CannotTell, UserError
from gpu_health.common.node_name import node_name
from gpu_health.config import loading
from gpu_health.config.arguments import Parser, checked
from gpu_health.doctor import daemon_knowledge, diagnosis, environment, job_log, pytorch, try_devices
from gpu_health.doctor.conclusion import conclude
from gpu_health.doctor.diagnosis import Diagnosis
from gpu_health.doctor.document import document, report
from gpu_health.doctor.job import command as job_command
from gpu_health.doctor.observations import Environment
from gpu_health.model.facts import Facts
from gpu_health.model.snapshot import Snapshot
from gpu_health.monitor.role import DOCTOR
from gpu_health.state import daemon_findings, pauses
from gpu_health.state.daemon_findings import Findings
from gpu_health.state.folder import StateFolder

_WORKER_START = 2.0
_READ_PAUSES_EVERY = 0.1  # seconds
# Shorter timeouts, in seconds, for when the daemon knows of a hung GPU. `doctor` then waits only long enough to learn
# whether this process uses that GPU.
_NVML_TIMEOUT_AFTER_HANG, _CUDA_TIMEOUT_AFTER_HANG = 2.0, 8.0


def _device(text: str) -> int:
    if not (match := re.fullmatch(r"(?:cuda:)?([0-9]{1,9})", text.strip().lower())):
        raise ValueError("expected a number, such as 1 or cuda:1")
    return int(match[1])


def _interpreter(text: str) -> str:
    if not (path := shutil.which(text)):
        raise ValueError("expected a Python interpreter that can be run")
    return path


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = Parser(
        "doctor",
        epilog="Run doctor where your program fails: in the same job, container and shell. It needs no root.\n"
        "With --job, run it on any machine that has Slurm's commands. It then exits with 0, or 3 if it can't tell.\n"
        "The daemon's settings apply. Exit status: 0 if CUDA works here, 1 if CUDA work would fail, 2 for bad flags,\n"
        "3 if it can't tell, as while the exporter is paused.",
    )
    job_command.add_job_flag(parser)
    parser.add_argument("--device", type=checked(_device), metavar="N", help="Check only cuda:N.")
    parser.add_argument("--error", action="append", default=[], metavar="TEXT", help="Explain this error message.")
    parser.add_argument(
        "--log", action="append", default=[], metavar="FILE", help="Explain the error in this job log; - is stdin."
    )
    python = parser.add_mutually_exclusive_group()
    python.add_argument(
        "--python",
        type=checked(_interpreter),
        metavar="PATH",
        help="Require a PyTorch with CUDA in this Python. By default, check the first Python on the PATH, "
        "if it has PyTorch.",
    )
    python.add_argument("--no-python", action="store_true", help="Do not check PyTorch.")
    parser.add_format()
    job_command.add_node_flags(parser)
    loading.add_flags(parser, shown=False)
    arguments = parser.parse_args(argv)
    job_command.refuse_stray_flags(arguments)
    return arguments


def run(argv: list[str], launcher: Launcher) -> int:
    arguments = _parse(argv)
    # `doctor` tries the devices itself, so periodic probes are off. Only the user sees the report, so the report may
    # name processes.
    settings = loading.load(arguments).model_copy(update={"probe_interval": 0, "owners_names": True})
    reports = [*map(job_log.from_text, arguments.error), *map(job_log.from_file, arguments.log)]
    if arguments.job:
        return job_command.run(arguments, settings, reports)
    reported = job_log.combined(reports) if reports else None
    with set_up_node(settings, launcher, DOCTOR) as node:
        try:
            found, seen = suspension.run(lambda: _examine_unless_paused(node, arguments))
        except OSError as error:
            raise UserError(f"no process can be started here: {error.strerror}; see ulimit -a") from None
    snapshot = Snapshot(found.facts, found.verdict, time.monotonic(), time.time())
    conclusion = conclude(found, seen, reported, snapshot.unix)
    is_demo = node.launcher.simulated
    host = "the demo node" if is_demo else node_name()
    status = document(snapshot, seen, reported, conclusion, host, is_demo)
    print(json.dumps(status, indent=2) if arguments.format == "json" else "\n".join(report(status)))
    return CannotTell.status if found.facts.paused else 0 if conclusion.works else 1


async def _examine_unless_paused(node: NodeSetup, arguments: argparse.Namespace) -> tuple[Diagnosis, Environment]:
    """Returns the diagnosis with what was observed. If a full pause stands or begins, the pause is the diagnosis.

    A pause of only the probes does not stop `doctor`. The Prolog makes one for every job, to keep other processes off
    the job's GPUs, and `doctor` is the job's own process.
    """
    settings, folder = node.settings, StateFolder(node.settings.state_path)
    variables = {**(node.demo.job_environment if node.demo else {}), **os.environ}
    seen = environment.read(variables, settings.path_procfs, settings.path_sysfs, arguments.device)
    # This comes before the pauses are read. So either `doctor` sees a new pause, or `pause` sees `doctor`.
    with folder.announce("driver"):
        work = asyncio.create_task(_examine(node, arguments, variables, seen))
        try:
            while not (pause := pauses.full(folder)):
                if work.done():
                    return work.result()
                await asyncio.wait([work], timeout=_READ_PAUSES_EVERY)
        finally:
            work.cancel()
            await asyncio.wait([work])
    return diagnosis.without_the_driver(Facts(pause=pause), settings.policy(), time.monotonic()), seen


async def _examine(
    node: NodeSetup, arguments: argparse.Namespace, variables: Mapping[str, str], seen: Environment
) -> tuple[Diagnosis, Environment]:
    """Tries CUDA and PyTorch, and returns the diagnosis with what was observed."""
    settings, policy, demo = node.settings, node.settings.policy(), node.demo
    known = daemon_findings.read(StateFolder(settings.state_path))
    # Another driver call would only leave another stuck process.
    if hang := daemon_knowledge.certain_hang(known, seen):
        return diagnosis.without_the_driver(hang, policy, time.monotonic()), seen
    async with _device_check(node, variables, seen, known) as (device_check, cuda_timeout):
        seen = await device_check.try_devices(await device_check.list_devices(cuda_timeout))
        facts, now = device_check.facts(), time.monotonic()
        found = diagnosis.diagnose(facts, seen, known, policy, now)

        # Without --python, skip PyTorch if it could hang in a faulty driver, or would only repeat CUDA's error.
        is_worth_asking = seen.devices and not any(cause.needs_admin for cause in found.causes)
        by_default = is_worth_asking and not (arguments.no_python or demo)  # A real PyTorch can't see the demo's GPUs.
        if python := arguments.python or (by_default and pytorch.active_python(variables)):
            # The demo's devices are not the ones that a real PyTorch would open.
            permission = None if demo else functools.partial(device_check.devices_for_a_tensor, seen)
            torch = await pytorch.ask(python, bool(arguments.python), variables, settings.probe_timeout, permission)
            seen = replace(seen, torch=torch)
            found = diagnosis.diagnose(facts, seen, known, policy, now)
    return found, seen


@contextlib.asynccontextmanager
async def _device_check(
    node: NodeSetup, variables: Mapping[str, str], seen: Environment, known: Findings
) -> AsyncIterator[tuple[try_devices.DeviceCheck, float]]:
    """Watches the GPUs for the block. Gives the check of the devices, and the time that CUDA may take to start."""
    settings, timeout = node.settings, node.settings.probe_timeout
    nvml_timeout, cuda_timeout = settings.poll_timeout + _WORKER_START, timeout
    if daemon_knowledge.may_meet_a_hang(known, seen):
        nvml_timeout, cuda_timeout = _NVML_TIMEOUT_AFTER_HANG, min(timeout, _CUDA_TIMEOUT_AFTER_HANG)
    async with watching(node, nvml_timeout, daemon_knowledge.named_uuids(seen)) as monitor:
        options = try_devices.DeviceCheckOptions(monitor, node.launcher, variables, timeout, settings.state_path, known)
        yield try_devices.DeviceCheck(options, seen), cuda_timeout
