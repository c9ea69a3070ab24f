"""`history`: what happened to a GPU, a job or a pod, from the state folder or from a daemon."""

from __future__ import annotations

import json
import time

from gpu_health.children.launcher import Launcher
from gpu_health.client import history, remote
from gpu_health.config import loading
from gpu_health.config.arguments import Parser, checked
from gpu_health.history.query import USUAL_LIMIT, Query, parse_job, parse_limit, parse_owner, parse_since
from gpu_health.outputs import history_text


def _parser() -> Parser:
    parser = Parser(
        "history",
        epilog="A user who may not read the history file is answered by this node's daemon, over HTTP.\n"
        "Exit status: 0; 2 for bad flags; 3 if the history can't be read.",
    )
    parser.add_argument("--job", type=checked(parse_job), metavar="ID", help="Only this Slurm job's.")
    parser.add_argument("--pod", type=checked(parse_owner), metavar="POD",
                        help="Only this pod's, by uid, name or namespace/name.")  # fmt: skip
    parser.add_gpus("Only these cards; a PCI address means every card that the slot has held.")
    parser.add_argument("--since", type=checked(lambda text: parse_since(text, time.time())), default=0, metavar="WHEN",
                        help="How long ago, such as 12h, or a time, such as 2026-01-05T03:00.")  # fmt: skip
    parser.add_argument("--limit", type=checked(parse_limit), default=USUAL_LIMIT, metavar="COUNT",
                        help=f"Only so many of the newest. Default, and a daemon's most: {USUAL_LIMIT}.")  # fmt: skip
    parser.add_timeout()
    parser.add_format()
    remote.add_flags(parser)
    loading.add_flags(parser, shown=False)
    return parser


def run(argv: list[str], launcher: Launcher) -> int:
    arguments = _parser().parse_args(argv)
    settings, credentials = loading.load(arguments), remote.credential_files(arguments)
    query = Query(arguments.job or "", arguments.pod or "", tuple(arguments.gpus), arguments.since, arguments.limit)
    if arguments.url:
        document = history.fetch(remote.Endpoint(arguments.url, credentials), query, arguments.timeout)
    else:
        document = history.of_this_node(settings, credentials, query, arguments.timeout)
    print(json.dumps(document, indent=2) if arguments.format == "json" else "\n".join(history_text.report(document)))
    return 0
