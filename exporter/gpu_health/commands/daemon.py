"""Starts the daemon, and answers the requests that other commands send to its socket."""

from __future__ import annotations

import functools
import logging
import time

from gpu_health.children.launcher import Launcher
from gpu_health.client.setup import NodeSetup, set_up_node
from gpu_health.commands import supervisor
from gpu_health.common import logs, start_up
from gpu_health.config import loading
from gpu_health.config.arguments import COMMANDS, Parser
from gpu_health.model import selection
from gpu_health.model.facts import Facts
from gpu_health.model.snapshot import Snapshot
from gpu_health.monitor.monitor import Monitor
from gpu_health.monitor.role import DAEMON
from gpu_health.outputs import status_document
from gpu_health.outputs.phrases import HIDDEN_PROCESSES
from gpu_health.sources.machine import in_own_image
from gpu_health.state import daemon_findings
from gpu_health.state.folder import StateFolder
from gpu_health.state.socket_client import Answer, Request
from gpu_health.state.socket_server import ControlServer
from gpu_health.verdict import history_rules
from gpu_health.web.routes import HistoryRoute, Routes
from gpu_health.web.serving import WebService, handle_signals_during_start

_CHILDREN_END_WITHIN = 10.0

log = logging.getLogger("gpu_health")


async def answer_request(monitor: Monitor, demo: bool, request: Request) -> Answer:
    """Carries out one request from the daemon's socket, and returns the answer."""
    if request["do"] == "probe":
        probed, snapshot = await monitor.probe(request["gpus"], request["claim"], request["deadline"])
        return {
            "outcomes": probed.outcomes,
            "held_by": probed.held_by,
            "status": status_document.document(snapshot, demo),
        }
    if request["do"] == "status":
        return {"status": status_document.document(monitor.snapshot, demo)}
    if request["do"] == "write_history":
        return {"saved": await monitor.write_history()}
    if request["do"] == "heed_qualify":
        return {"held_by": await monitor.release_driver(_CHILDREN_END_WITHIN)}
    facts, names = monitor.refresh(), request.get("gpus", [])
    try:
        # The GPU names in a pause request are checked only after every GPU has answered. Until then, an unknown name
        # may belong to a GPU that has not answered yet.
        all_known = bool(facts.gpus) and all(gpu.poll for gpu in facts.gpus)
        addresses = _addresses(facts, names) if request["do"] == "clear" or all_known else []
    except LookupError as error:
        return {"error": str(error)}
    if request["do"] == "heed_pauses":
        return {"held_by": await monitor.release_driver(_CHILDREN_END_WITHIN)}
    gpus = [gpu for gpu in facts.gpus if not names or gpu.identity.address in addresses]
    recurring = request.get("recurring", False)
    cleared, saved = await monitor.clear(addresses if names else None, recurring)
    return {
        "cleared": cleared,
        "saved": saved,
        "results": [result.number for gpu in gpus for result in gpu.qualify_findings],
        "recurring": [] if recurring else history_rules.recurring_names(gpus, time.monotonic()),
    }


def _addresses(facts: Facts, names: list[str]) -> list[str]:
    """Returns the PCI addresses of the named GPUs, and skips the names of MIG instances.

    Raises LookupError for a name that matches no GPU and no MIG instance.
    """
    instances = {mig.uuid.lower() for gpu in facts.gpus if gpu.poll for mig in gpu.poll.instances}
    gpu_names = [name for name in names if name.lower() not in instances]
    present = [gpu.identity for gpu in facts.gpus]
    absent = [card for card in facts.absent_cards if any(selection.matches(card, name) for name in gpu_names)]
    others = [name for name in gpu_names if not any(selection.matches(card, name) for card in absent)]
    return [gpu.address for gpu in (*selection.pick(present, others), *absent)]


def run(argv: list[str], launcher: Launcher) -> int:
    handle_signals_during_start()
    commands = "\n".join(f"  {name:12}{summary}" for name, summary in COMMANDS.items())
    parser = Parser(
        description="Says whether a new process can use each NVIDIA GPU, and if not, why not and how to fix it.",
        epilog="Exit status: 0 after a normal stop; 1 if it can't listen on its address; 2 for bad settings.",
        usage="[COMMAND] [flags | --help | --version]",
    )
    parser.description = f"{parser.description}\n\ncommands (without a command, the daemon runs):\n{commands}"
    usual = loading.add_flags(parser)
    usual.add_argument("--config.check", dest="only_check", action="store_true", help="Check the settings, and exit.")
    arguments = parser.parse_args(argv)
    settings = loading.load(arguments)
    service = WebService(settings)
    if arguments.only_check:
        print("The settings are valid.")
        return 0

    service.listen()
    if in_own_image():
        supervisor.become_supervised()
    logs.set_up(settings.log_level, settings.log_format)
    with set_up_node(settings, launcher, DAEMON) as node_setup:
        return service.run(functools.partial(_serve, node_setup, service))


async def _serve(node_setup: NodeSetup, service: WebService) -> None:
    """Runs the monitor, the web server and the control socket until the daemon is stopped."""
    settings, launcher, demo = node_setup.settings, node_setup.launcher, node_setup.demo
    folder = StateFolder(settings.state_path)
    for _ in range(10):  # Try several times, because a command may hold the folder's lock for a moment.
        if folder.claim() or not folder.contested:
            break
        time.sleep(0.02)
    routes = Routes(demo=launcher.simulated, dcgm=settings.compat_dcgm, hides_owners=settings.owners_hide)
    findings_publisher = daemon_findings.Publisher(folder)

    def publish(snapshot: Snapshot) -> None:
        routes.publish(snapshot)
        if not settings.demo:
            findings_publisher.publish(snapshot)

    monitor = Monitor(settings, launcher, folder, publish, node_setup.role)
    routes.publish(monitor.snapshot)
    routes.expect_scrape = monitor.expect_scrape
    routes.history = HistoryRoute(monitor.answer_history)
    monitor.url = service.start_serving(routes, demo="true" if launcher.simulated else "")
    if not monitor.snapshot.facts.sees_host_processes:
        log.warning(HIDDEN_PROCESSES)
    supervisor.notify("READY=1")
    start_up.end()

    answer = functools.partial(answer_request, monitor, launcher.simulated)
    control = ControlServer(folder, settings, monitor.tasks, answer)
    work = [monitor.run(), control.run(), supervisor.feed_watchdog(), *([demo.play()] if demo else [])]
    try:
        await service.work_until_stopped(*work)
    finally:
        supervisor.notify("STOPPING=1")
        await monitor.close()
