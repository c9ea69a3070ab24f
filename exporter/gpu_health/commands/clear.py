"""The `clear` command, which makes the daemon forget faults.

Without a daemon, the command can clear only what outlasts a reboot: the failed or slow results of `qualify`, and with
`--recurring` the cards' fault counts.
"""

from __future__ import annotations

import asyncio
import contextlib
import sys
import time
from collections.abc import Sequence
from dataclasses import replace

from gpu_health.children.launcher import Launcher
from gpu_health.client import control
from gpu_health.client.local import watching
from gpu_health.client.setup import NodeSetup, set_up_node
from gpu_health.common.errors import UserError
from gpu_health.common.text import counted, listed, printable
from gpu_health.config import loading
from gpu_health.config.arguments import Parser
from gpu_health.config.settings import Settings
from gpu_health.model import selection
from gpu_health.model.facts import Facts, Gpu
from gpu_health.monitor import cards, state_file, state_format
from gpu_health.monitor.role import PROBE
from gpu_health.state import qualify_results
from gpu_health.state.folder import StateFolder
from gpu_health.verdict import history_rules


def _has_qualify_findings(folder: StateFolder) -> bool:
    with contextlib.suppress(ValueError):  # The file is damaged, so `check` reports no results from it either.
        return any(result.is_finding for result in qualify_results.read(folder))
    return False


def _saved_state(folder: StateFolder) -> state_format.Saved | None:
    with contextlib.suppress(ValueError):  # The file is damaged, so `check` reports no faults from it either.
        return state_file.read(folder)
    return None


def _named_gpus(settings: Settings, launcher: Launcher, names: Sequence[str]) -> list[Gpu]:
    """Polls the node without a daemon, and returns the named GPUs, or all GPUs if none is named."""
    with set_up_node(settings, launcher, PROBE) as node_setup:
        facts = asyncio.run(_read_facts(node_setup, names))
    if not any(gpu.identity.uuid for gpu in facts.gpus):
        raise UserError("no daemon is running, and NVML identifies no GPU; run `check` to see why")
    try:
        named = selection.pick([gpu.identity for gpu in facts.gpus], names)
    except LookupError as error:
        raise UserError(str(error)) from None
    return [gpu for gpu in facts.gpus if not names or gpu.identity in named]


def _restart_counts(folder: StateFolder, gpus: Sequence[Gpu]) -> None:
    """Removes these cards' fault counts from the state file. Only the holder of the folder's lock may write it."""
    if not folder.claim():
        raise UserError(f"the fault counts can't be changed: {printable(folder.problem, 4096)}")
    try:
        if saved := _saved_state(folder):
            uuids = {gpu.identity.uuid for gpu in gpus} - {""}
            unnamed = {gpu.identity.address for gpu in gpus if not gpu.identity.uuid}
            kept = (
                cards.with_faults(card, ())
                if card.identity.uuid in uuids or (card.is_seated and card.identity.address in unnamed)
                else card
                for card in saved.cards
            )
            folder.write(folder.state_file, state_format.encode(replace(saved, cards=tuple(kept))))
    finally:
        folder.release()


def _clear_without_daemon(settings: Settings, launcher: Launcher, names: Sequence[str], recurring: bool) -> bool:
    """Clears what can be cleared without a daemon, and returns whether there was any such thing. Raises OSError."""
    folder = StateFolder(settings.state_path)
    saved = _saved_state(folder) if recurring else None
    if not (_has_qualify_findings(folder) or (saved and any(card.faults for card in saved.cards))):
        return False
    gpus = _named_gpus(settings, launcher, names)
    if failed := [gpu for gpu in gpus if recurring and gpu.card_faults]:
        _restart_counts(folder, failed)
        print(f"The fault count of {counted(len(failed), 'card')} starts again.")
    if numbers := {result.number for gpu in gpus for result in gpu.qualify_findings}:
        count = qualify_results.clear(folder, numbers)
        print(f"Forgot {counted(count, 'result')} in which qualify found a GPU faulty or slow.")
    if not (failed or numbers):
        return False
    print("Other faults can be cleared only while a daemon runs.")
    _say_what_recurs([] if recurring else history_rules.recurring_names(gpus, time.monotonic()))
    return True


def _say_what_recurs(names: Sequence[str]) -> None:
    if names:
        print(
            f"fault_recurring still stands for GPU {listed(names)}. To end it, run qualify. If you trust the card "
            f"without a test, run clear --recurring --gpus {','.join(names)}"
        )


async def _read_facts(node_setup: NodeSetup, names: Sequence[str]) -> Facts:
    async with watching(node_setup, node_setup.settings.policy().first_call_timeout, names) as monitor:
        return monitor.refresh()


def run(argv: list[str], launcher: Launcher) -> int:
    parser = Parser("clear", epilog="Exit status: 0 on success; 1 if the faults could not be cleared.")
    parser.add_gpus("Clear only the faults of these GPUs, and keep the node's faults.")
    parser.add_argument(
        "--recurring",
        action="store_true",
        help="Also start the cards' fault count again, which ends fault_recurring without a passed qualify.",
    )
    loading.add_flags(parser, shown=False)
    arguments = parser.parse_args(argv)
    settings = loading.load(arguments)
    folder = control.daemon_folder(settings)
    answer = control.ask(folder, {"do": "clear", "gpus": arguments.gpus, "recurring": arguments.recurring})
    if answer is None and not settings.demo:
        with control.plain_errors(folder):
            if _clear_without_daemon(settings, launcher, arguments.gpus, arguments.recurring):
                return 0
    if answer is None:
        raise UserError(f"no daemon uses {printable(folder.path, 4096)}; start it, or give its --state.dir")
    print(f"Forgot {counted(answer['cleared'], 'fault')}. Problems that the driver still reports stay until repaired.")
    _say_what_recurs(answer.get("recurring", []))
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
