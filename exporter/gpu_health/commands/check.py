"""`check`: one verdict, from a daemon, from many, or from a look of its own.

`check` on many nodes: asks them side by side, and prints a row for each.
"""

from __future__ import annotations

import argparse
import math
import queue
import re
import resource
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from urllib.parse import SplitResult

from gpu_health.children.launcher import Launcher
from gpu_health.client import remote
from gpu_health.client import targets as check_targets
from gpu_health.client.targets import Target
from gpu_health.common.errors import CannotTell
from gpu_health.common.text import duration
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

_MAX_AT_ONCE = 512


def check_fleet(targets: Sequence[Target], arguments: argparse.Namespace, deadline: float) -> int:
    names = {url: name for name, url in targets}
    urls = list(names)
    client = remote.Client(arguments, urls)
    # Half of the descriptors, since a node that we have given up on may keep its own for a while.
    at_once = max(1, min(_MAX_AT_ONCE, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2 - 8))
    # Silent nodes at the start of the list must leave time for those at its end.
    share = (deadline - time.monotonic()) / math.ceil(len(urls) / at_once)
    timeout = max(0.05, min(arguments.node_timeout, share))
    late, unasked = f"no answer within {duration(timeout)}", "not asked before --timeout"

    def without_verdict(url: SplitResult, cause: str, state: fleet.NodeState = "unreachable") -> NodeRow:
        return fleet.without_verdict(names[url], _address(url), state, cause, arguments.fail_on)

    def ask(url: SplitResult) -> NodeRow:
        began = time.monotonic()
        try:
            status = client.fetch(url, timeout)
            status = narrowed(status, arguments.gpus) if arguments.gpus else status
            return fleet.node_row(names[url], _address(url), status, arguments.fail_on)
        except remote.NoStatus as error:
            return without_verdict(url, error.cause if time.monotonic() - began < timeout else late)
        except CannotTell as error:  # it has no such GPU
            return without_verdict(url, str(error), "unknown")
        except remote.WRONG_SHAPE:
            return without_verdict(url, f"its answer {remote.NOT_OURS}")

    answers = _ask_all(urls, ask, at_once, timeout, deadline)
    rows = [answers.get(url) or without_verdict(url, late if url in answers else unasked) for url in urls]
    rows = fleet.problems_first(rows)
    exit_status, headline = fleet.conclude_fleet(rows)
    terminal.print_fleet(rows, exit_status, headline, as_json=arguments.format == "json")
    return exit_status


def _address(url: SplitResult) -> str:
    return remote.describe(url).removesuffix("/status.json")


def _ask_all(
    urls: Sequence[SplitResult], ask: Callable[[SplitResult], NodeRow], at_once: int, timeout: float, deadline: float
) -> dict[SplitResult, NodeRow | None]:
    """None for a node that was late, and nothing for one whose turn never came.

    Each has a thread that can be left behind, since no socket timeout ends a name lookup or a slow drip of bytes.
    """
    waiting = deque(urls)
    due: dict[SplitResult, float] = {}  # of those that are being asked, the earliest first
    answers: dict[SplitResult, NodeRow | None] = {}
    arrivals: queue.SimpleQueue[tuple[SplitResult, NodeRow]] = queue.SimpleQueue()

    def start(url: SplitResult) -> bool:
        try:
            threading.Thread(target=lambda: arrivals.put((url, ask(url))), daemon=True).start()
        except RuntimeError:  # a limit on tasks: go on with the threads that we have
            if not answers:
                raise CannotTell("there is no thread to spare") from None
            return False
        answers[url], due[url] = None, min(time.monotonic() + timeout, deadline)
        return True

    while due or (waiting and time.monotonic() < deadline):
        while waiting and len(due) < at_once and time.monotonic() < deadline and start(waiting[0]):
            waiting.popleft()
        try:
            url, row = arrivals.get(timeout=max(0, min(due.values()) - time.monotonic()) if due else 0.05)
            answers[url] = row
            due.pop(url, None)
        except queue.Empty:
            now = time.monotonic()
            for url in [url for url, moment in due.items() if moment <= now]:
                del due[url]
    return answers


_WINDING_UP = 0.3  # of the timeout, kept for ending children and printing


def _failing_names(text: str) -> list[str]:
    names = re.findall(r"[^,\s]+", text.lower().replace("-", "_"))
    if any(name not in STATES and name not in REASONS for name in names):
        raise ValueError("expected states or reasons, such as degraded or exclusive_held")
    return names


def _parser() -> Parser:
    parser = Parser(
        "check",
        epilog="Without --url or --nodes, the daemon's settings apply.\n"
        "Exit status: 0 if the node is fit for jobs; 1 if it is unfit, or has a state or reason named by --fail-on;\n"
        "2 for bad flags; 3 if it can't tell, as when a node is unreachable.",
    )
    parser.add_gpus("Only these GPUs.")
    parser.add_argument("--fail-on", action="extend", type=checked(_failing_names), default=[], metavar="NAMES",
                        help="States or reasons that count as failure too.")  # fmt: skip
    parser.add_timeout()
    parser.add_format()
    remote.add_flags(parser, many=True)
    check_targets.add_flags(parser)
    return parser


def run(argv: list[str], launcher: Launcher) -> int:
    arguments, settings_given = None, True
    asks_daemons = any(word.partition("=")[0] in ("--url", "--nodes", "--nodes.file") for word in argv)
    if asks_daemons and not {"-h", "--help"} & {*argv}:
        arguments, others = _parser().parse_known_args(argv)
        settings_given = bool(others)
    if arguments is None or settings_given:
        from gpu_health.config import loading  # slow to import, and asking a daemon doesn't need it

        loading.add_flags(parser := _parser(), shown=False)
        arguments = parser.parse_args(argv)
        settings = loading.load(arguments)
        if asks_daemons and any(getattr(arguments, name) is not None for name in loading.SETTINGS):
            print("With --url the daemon's own settings apply, and not those given here.", file=sys.stderr)

    deadline = process_started() + arguments.timeout - min(_WINDING_UP, arguments.timeout / 4)
    targets = check_targets.targets(arguments)
    if check_targets.is_fleet(arguments):
        return check_fleet(targets, arguments, deadline)
    if not targets:
        from gpu_health.client.local import take_look

        return _report(*take_look(settings, launcher, arguments.gpus, deadline), arguments)
    arguments.url = targets[0].url
    document = remote.fetch_status(arguments, deadline - time.monotonic())
    try:
        return _report(document, True, arguments)
    except remote.WRONG_SHAPE:
        raise CannotTell(f"{remote.describe(arguments.url)} {remote.NOT_OURS}") from None


def _report(status: Status, complete: bool, arguments: argparse.Namespace) -> int:
    if arguments.gpus:
        status = narrowed(status, arguments.gpus)
    exit_status, headline = conclude(status, arguments.fail_on, complete)
    terminal.print_verdict(status, exit_status, headline, as_json=arguments.format == "json")
    return exit_status
