"""The `check` command, which prints a verdict. It asks one daemon or many, or checks this node by itself."""

from __future__ import annotations

import argparse
import os
import re
import sys
import time

from gpu_health.children.launcher import Launcher
from gpu_health.client import remote, targets
from gpu_health.client.fleet import Patience, ask_fleet
from gpu_health.common.errors import CannotTell
from gpu_health.common.text import printable
from gpu_health.config import loading
from gpu_health.config.arguments import Parser, checked
from gpu_health.model.reasons import REASONS
from gpu_health.model.status import Status
from gpu_health.model.verdicts import STATES
from gpu_health.outputs import terminal
from gpu_health.sources.host import process_started
from gpu_health.status import fleet
from gpu_health.status.fleet import NodeRow
from gpu_health.status.narrowing import narrowed
from gpu_health.status.summary import conclude

_CLEANUP_TIME = 0.3  # seconds of the timeout that are kept for stopping child processes and printing


def _parse_fail_on(text: str) -> list[str]:
    names = re.findall(r"[^,\s]+", text.lower().replace("-", "_"))
    if any(name not in STATES and name not in REASONS for name in names):
        raise ValueError("expected states or reasons, such as degraded or exclusive_held")
    return names


def _parser() -> Parser:
    parser = Parser(
        "check",
        epilog="Without --url or --nodes, it checks this node by itself, and accepts the daemon's settings.\n"
        "Exit status: 0 if the node is fit for jobs; 1 if it is unfit, or has a state or reason named by --fail-on;\n"
        "2 for bad flags; 3 if it can't tell, as when a node is unreachable.",
    )
    parser.add_gpus("Only these GPUs.")
    parser.add_argument("--fail-on", action="extend", type=checked(_parse_fail_on), default=[], metavar="NAMES",
                        help="Also fail on these states or reasons.")  # fmt: skip
    parser.add_timeout()
    parser.add_format()
    remote.add_flags(parser, many=True)
    targets.add_flags(parser)
    loading.add_flags(parser, shown=False)
    return parser


def run(argv: list[str], launcher: Launcher) -> int:
    arguments = _parser().parse_args(argv)
    deadline = process_started() + arguments.timeout - min(_CLEANUP_TIME, arguments.timeout / 4)
    daemons = targets.targets(arguments)
    # A daemon has its own settings, so this machine's environment variables are ignored when a daemon is asked.
    settings = loading.load(arguments, environment={} if daemons else os.environ)
    if not daemons:
        # This module is slow to import, and asking a daemon does not need it.
        from gpu_health.client.local import check_without_daemon

        return _report(*check_without_daemon(settings, launcher, arguments.gpus, deadline), arguments)
    if any(getattr(arguments, name) is not None for name in loading.SETTINGS):
        print(
            "With --url or --nodes the daemon's own settings apply, so the settings given here are ignored.",
            file=sys.stderr,
        )
    credentials = remote.credential_files(arguments)
    if targets.is_fleet(arguments):
        patience = Patience(arguments.node_timeout, deadline)
        rows = ask_fleet(daemons, credentials, arguments.gpus, arguments.fail_on, patience)
        return _report_fleet(rows, arguments)
    status = remote.fetch_status(remote.Endpoint(daemons[0].url, credentials), deadline - time.monotonic())
    try:
        return _report(status, True, arguments)
    except ValueError as error:  # the client checks keys and types, but not the format of times
        raise CannotTell(f"the daemon's answer has a value that can't be read: {printable(error)}") from None


def _report_fleet(rows: list[NodeRow], arguments: argparse.Namespace) -> int:
    rows = fleet.problems_first(rows)
    exit_status, headline = fleet.conclude_fleet(rows)
    terminal.print_fleet(rows, exit_status, headline, as_json=arguments.format == "json")
    return exit_status


def _report(status: Status, complete: bool, arguments: argparse.Namespace) -> int:
    if arguments.gpus:
        status = narrowed(status, arguments.gpus)
    exit_status, headline = conclude(status, arguments.fail_on, complete)
    terminal.print_verdict(status, exit_status, headline, as_json=arguments.format == "json")
    return exit_status
