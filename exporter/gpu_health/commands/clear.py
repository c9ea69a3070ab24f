"""The `clear` command, which makes the daemon forget faults.

Without a daemon, the command can clear only the failed or slow results of `qualify`. They are the only faults that are
kept without a daemon.
"""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Sequence

from gpu_health.children.launcher import Launcher
from gpu_health.client import control
from gpu_health.client.local import watching
from gpu_health.client.setup import NodeSetup, set_up_node
from gpu_health.common.errors import UserError
from gpu_health.common.text import counted, printable
from gpu_health.config import loading
from gpu_health.config.arguments import Parser
from gpu_health.config.settings import Settings
from gpu_health.model import selection
from gpu_health.model.facts import Facts
from gpu_health.monitor.role import PROBE
from gpu_health.state import qualify_results
from gpu_health.state.folder import StateFolder


def forget_results(settings: Settings, launcher: Launcher, names: Sequence[str]) -> int:
    """Clears the failed or slow `qualify` results of the named GPUs, or of all GPUs, without a daemon.

    Returns the number of cleared results. Raises OSError if the state folder can't be used.
    """
    folder = StateFolder(settings.state_path)
    try:
        if not any(result.outcome in ("failed", "slow") for result in qualify_results.read(folder)):
            return 0
    except ValueError:  # The file is damaged, so `check` reports no results from it either.
        return 0
    with set_up_node(settings, launcher, PROBE) as node_setup:
        facts = asyncio.run(_read_facts(node_setup, names))
    if not any(gpu.identity.uuid for gpu in facts.gpus):
        raise UserError("no daemon is running, and NVML identifies no GPU; run `check` to see why")
    try:
        named = selection.pick([gpu.identity for gpu in facts.gpus], names)
    except LookupError as error:
        raise UserError(str(error)) from None
    gpus = (gpu for gpu in facts.gpus if not names or gpu.identity in named)
    numbers = {result.number for gpu in gpus for result in gpu.qualify_findings}
    return qualify_results.clear(folder, numbers) if numbers else 0


async def _read_facts(node_setup: NodeSetup, names: Sequence[str]) -> Facts:
    async with watching(node_setup, node_setup.settings.policy().first_call_timeout, names) as monitor:
        return monitor.refresh()


def run(argv: list[str], launcher: Launcher) -> int:
    parser = Parser("clear", epilog="Exit status: 0 on success; 1 if the faults could not be cleared.")
    parser.add_gpus("Clear only the faults of these GPUs, and keep the node's faults.")
    loading.add_flags(parser, shown=False)
    arguments = parser.parse_args(argv)
    settings = loading.load(arguments)
    folder = control.daemon_folder(settings)
    answer = control.ask(folder, {"do": "clear", "gpus": arguments.gpus})
    with control.plain_errors(folder):
        if answer is None and not settings.demo and (count := forget_results(settings, launcher, arguments.gpus)):
            print(
                f"Forgot {counted(count, 'result')} in which qualify found a GPU faulty or slow. "
                "Other faults can be cleared only while a daemon runs."
            )
            return 0
    if answer is None:
        raise UserError(f"no daemon uses {printable(folder.path, 4096)}; start it, or give its --state.dir")
    print(f"Forgot {counted(answer['cleared'], 'fault')}. Problems that the driver still reports stay until repaired.")
    if not answer["saved"]:
        print("The state file can't be written, so the faults will return if the daemon restarts.", file=sys.stderr)
    if results := answer.get("results"):
        try:
            qualify_results.clear(folder, results)
        except (OSError, ValueError) as error:
            print(
                "The results of qualify could not be cleared, so qualify will still compare the card with its "
                f"earlier speeds: {printable(error, 1024)}",
                file=sys.stderr,
            )
    return 0
