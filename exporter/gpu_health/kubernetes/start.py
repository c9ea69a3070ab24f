"""Puts the controller together. Unlike `kubernetes.py`, this needs the controller extra.

Takes all of ours off the nodes, as after an uninstall.
"""

from __future__ import annotations

import argparse
import asyncio
import base64
import logging
import resource
import signal
import socket
import time
from collections.abc import AsyncIterator

import lightkube
import yaml
from lightkube.resources import core_v1
from msgspec.structs import replace

from gpu_health import __version__
from gpu_health.client import remote
from gpu_health.common import logs, start_up
from gpu_health.common.errors import BadSetting, CannotTell, UserError
from gpu_health.config.settings import Settings
from gpu_health.kubernetes import decision
from gpu_health.kubernetes.api import API_ERRORS, COMPONENT, CONFLICT, Api, DryRun, code_of, explain
from gpu_health.kubernetes.controller import Controller
from gpu_health.kubernetes.decision import Plan, Policy
from gpu_health.kubernetes.exporters import Credentials, Exporters
from gpu_health.kubernetes.fleet import Fleet, Options
from gpu_health.kubernetes.objects import Node
from gpu_health.kubernetes.routes import Routes
from gpu_health.web.guarded import GuardedAccess
from gpu_health.web.messages import Access
from gpu_health.web.server import Server, listen

_TRIES = 5


async def clean_up(api: Api, owner: str) -> AsyncIterator[str]:
    """Gives the name of each node that it has cleaned."""
    listed = [api.convert(whole) async for whole in api.client.list(core_v1.Node, chunk_size=100)]
    for name in (node.name for node in listed if node.record and node.record.owner == owner):
        for tries_left in reversed(range(_TRIES)):
            try:
                if node := await api.node(name):
                    await _clean(api, node)
                break
            except lightkube.ApiError as error:
                if code_of(error) != CONFLICT or not tries_left:
                    raise
        yield name


async def _clean(api: Api, node: Node) -> None:
    """The record goes last, so that a run that was cut short can be repeated."""
    if (record := node.record) and record.hold:
        others = decision.without_ours(node.taints, [record.hold.key])
        plan = Plan(replace(record, cordon=""), others, node.is_cordoned and record.cordon != "ours")
        if plan.changes_spec_of(node):
            node = await api.set_spec(node, *plan)
    await api.set_condition(node, None, None, time.time())


_CREDENTIALS_KEPT_FOR = 60.0

log = logging.getLogger("gpu_health")


class _RenewedCredentials:
    """Read again every minute, since a mounted Secret changes under a running pod."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, self._read_at = arguments, time.monotonic()
        try:
            self._current = self._read()
        except CannotTell as error:
            raise BadSetting(str(error)) from None

    def _read(self) -> Credentials:
        path = self._arguments.login_file
        login = f"Basic {base64.b64encode(remote.read_login(path)).decode()}" if path else ""
        return Credentials(remote.tls_context(self._arguments), login)

    def __call__(self) -> Credentials:
        if time.monotonic() - self._read_at > _CREDENTIALS_KEPT_FOR:
            self._read_at = time.monotonic()
            try:
                self._current = self._read()
            except CannotTell as error:
                log.warning("the credentials have gone bad; the last good ones stay", extra={"error": error})
        return self._current


def _client(path: str | None) -> lightkube.AsyncClient:
    try:
        config = lightkube.KubeConfig.from_file(path) if path else lightkube.KubeConfig.from_env()
        return lightkube.AsyncClient(config, field_manager=COMPONENT)
    # The library takes the file's shape on trust.
    except (lightkube.ConfigError, OSError, yaml.YAMLError, AssertionError, *remote.WRONG_SHAPE) as error:
        raise BadSetting(f"--kubeconfig: no cluster can be read from it: {explain(error)}") from None


def start(arguments: argparse.Namespace, settings: Settings) -> int:
    client = _client(arguments.kubeconfig)
    start_up.end()
    policy = Policy(
        arguments.taint,
        arguments.taint_key,
        arguments.taint_limit,
        arguments.taint_setup_grace,
        arguments.taint_patience,
    )
    options = Options(
        arguments.namespace or client.namespace,
        arguments.exporters_daemonset,
        policy,
        arguments.taint_repairers,
        arguments.exporters_interval,
        arguments.exporters_silence,
        arguments.dry_run,
    )
    ledger = arguments.taint_ledger or f"{options.daemon_set}-taints"
    api = (DryRun if options.dry_run else Api)(client, options.namespace, ledger)
    if arguments.clean_up:
        asyncio.run(_clean_up(api, options))
        return 0

    credentials = _RenewedCredentials(arguments)
    exporters = Exporters(arguments.scheme, arguments.server_name, credentials, arguments.exporters_timeout)
    access = GuardedAccess(settings.web_config_file) if settings.web_config_file else Access()
    listeners = [listener for address in settings.web_listen_address for listener in listen(address)]
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each silent exporter holds a socket
    logs.set_up(settings.log_level, settings.log_format)
    for library in ("httpx2", "httpcore2"):  # they would log every request
        logging.getLogger(library).setLevel(logging.WARNING)
    try:
        asyncio.run(_serve(Fleet(options, api, exporters), listeners, access))
    except Exception:
        log.exception("stopping over an internal error")
        return 1
    return 0


async def _clean_up(api: Api, options: Options) -> None:
    cleaned = 0
    try:
        async for name in clean_up(api, options.owner):
            print(f"{name}: {'would be cleaned' if options.dry_run else 'cleaned'}")
            cleaned += 1
    except API_ERRORS as error:
        raise UserError(f"can't clean up: {explain(error)}") from None
    if not cleaned:
        print(f"No node has a record of {options.owner}. See --namespace and --exporters.daemonset.")


async def _serve(fleet: Fleet, listeners: list[socket.socket], access: Access) -> None:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    loop.add_signal_handler(signal.SIGHUP, log.info, "SIGHUP is ignored; settings are read at start")
    controller, options = Controller(fleet), fleet.options
    server = Server(listeners, Routes(controller), access)
    mode = {"taint": str(options.policy.enabled).lower(), "dry_run": "true" if options.dry_run else ""}
    for url in server.urls():
        log.info("listening", extra={"url": url, "version": __version__, "daemonset": options.owner, **mode})
    tasks = [asyncio.create_task(work) for work in (stop.wait(), controller.run())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        log.info("stopping")
        server.close()
        for task in tasks:
            task.cancel()
