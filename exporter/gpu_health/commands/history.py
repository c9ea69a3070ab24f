"""The `history` command, which shows what happened to a GPU, a job or a pod. It reads the file or asks daemons."""

from __future__ import annotations

import sys
import time

from gpu_health.children.launcher import Launcher
from gpu_health.client import history, remote, targets
from gpu_health.client.fleet import Patience
from gpu_health.client.history import History
from gpu_health.common.errors import CannotTell
from gpu_health.config import loading
from gpu_health.config.arguments import Parser, checked
from gpu_health.history import fleet
from gpu_health.history.query import USUAL_LIMIT, Query, parse_job, parse_limit, parse_owner, parse_since
from gpu_health.outputs import history_text


def _parser() -> Parser:
    parser = Parser(
        "history",
        epilog="If you may not read the history file, the command asks this node's daemon over HTTP.\n"
        "Exit status: 0 on success; 2 for bad flags; 3 if the history can't be read, or no node answers.",
    )
    parser.add_argument("--job", type=checked(parse_job), metavar="ID", help="Only this Slurm job's events.")
    parser.add_argument("--pod", type=checked(parse_owner), metavar="POD",
                        help="Only this pod's events. Give its uid, name or namespace/name.")  # fmt: skip
    parser.add_gpus("Only these cards; a PCI address means every card that the slot has held.")
    parser.add_argument("--since", type=checked(lambda text: parse_since(text, time.time())), default=0, metavar="WHEN",
                        help="Only events since this time, such as 2026-01-05T03:00, "
                        "or 12h for 12 hours ago.")  # fmt: skip
    parser.add_argument("--limit", type=checked(parse_limit), default=USUAL_LIMIT, metavar="COUNT",
                        help="Show at most this many of the newest events. "
                        f"Default: {USUAL_LIMIT}, which is also the most that a daemon returns.")  # fmt: skip
    parser.add_timeout()
    parser.add_format()
    remote.add_flags(parser, many=True)
    targets.add_flags(parser)
    loading.add_flags(parser, shown=False)
    return parser


def run(argv: list[str], launcher: Launcher) -> int:
    arguments = _parser().parse_args(argv)
    settings, credentials = loading.load(arguments), remote.credential_files(arguments)
    query = Query(arguments.job or "", arguments.pod or "", tuple(arguments.gpus), arguments.since, arguments.limit)
    daemons, is_unanswered = targets.targets(arguments), False
    if targets.is_fleet(arguments):
        patience = Patience(arguments.node_timeout, time.monotonic() + arguments.timeout)
        answers = history.fetch_many([(daemon, query) for daemon in daemons], credentials, patience)
        by_node = [(daemon.name, each) for daemon, each in zip(daemons, answers, strict=True)]
        found = History.of(fleet.joined(query, by_node))
        is_unanswered = all(each["unknown_reason"] == "no_answer" for each in answers)
    elif daemons:
        found = History.of(history.fetch(remote.Endpoint(daemons[0].url, credentials), query, arguments.timeout))
    else:
        found = history.of_this_node(settings, credentials, query, arguments.timeout)
    write = history_text.as_json if arguments.format == "json" else history_text.report
    sys.stdout.writelines(f"{line}\n" for line in write(*found))
    return CannotTell.status if is_unanswered else 0
