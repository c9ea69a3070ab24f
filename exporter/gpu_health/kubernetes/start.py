"""Starts the controller, or with --clean-up removes what the controller has put on the nodes."""

from __future__ import annotations

import argparse
import asyncio
import functools
import logging
import resource
import time

import lightkube
import yaml
from lightkube.resources import core_v1
from msgspec.structs import replace

from gpu_health.client import remote
from gpu_health.common import logs, start_up
from gpu_health.common.errors import BadSetting, CannotTell, UserError
from gpu_health.config.settings import Settings
from gpu_health.kubernetes import decision
from gpu_health.kubernetes.api import API_ERRORS, COMPONENT, CONFLICT, PAGE_SIZE, Api, DryRunApi, explain, http_status
from gpu_health.kubernetes.cluster import Cluster, Options
from gpu_health.kubernetes.controller import Controller
from gpu_health.kubernetes.decision import Plan, TaintPolicy
from gpu_health.kubernetes.exporters import Credentials, ExporterClient
from gpu_health.kubernetes.objects import Node
from gpu_health.kubernetes.routes import Routes
from gpu_health.web.serving import WebService

_CREDENTIALS_KEPT_FOR = 60.0
_CLEAN_UP_TRIES = 5
_WRONG_SHAPE = (AssertionError, LookupError, TypeError, AttributeError, ValueError)

log = logging.getLogger("gpu_health")


class _RenewedCredentials:
    """Returns the credentials, and reads them again every minute, because a mounted Secret can change."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, self._read_at = arguments, time.monotonic()
        try:
            self._current = self._read()
        except CannotTell as error:
            raise BadSetting(str(error)) from None

    def _read(self) -> Credentials:
        path = self._arguments.login_file
        login = remote.basic_authorization(remote.read_login(path)) if path else ""
        return Credentials(remote.tls_context(remote.credential_files(self._arguments)), login)

    def __call__(self) -> Credentials:
        if time.monotonic() - self._read_at > _CREDENTIALS_KEPT_FOR:
            self._read_at = time.monotonic()
            try:
                self._current = self._read()
            except CannotTell as error:
                log.warning("can't read the new credentials, so the previous ones stay in use", extra={"error": error})
        return self._current


def _api_client(path: str | None) -> lightkube.AsyncClient:
    try:
        config = lightkube.KubeConfig.from_file(path) if path else lightkube.KubeConfig.from_env()
        return lightkube.AsyncClient(config, field_manager=COMPONENT)
    # The library does not check the file's structure, so a wrong file raises all kinds of errors.
    except (lightkube.ConfigError, OSError, yaml.YAMLError, *_WRONG_SHAPE) as error:
        raise BadSetting(f"--kubeconfig: can't read the cluster's configuration: {explain(error)}") from None


def _options(arguments: argparse.Namespace, default_namespace: str) -> Options:
    policy = TaintPolicy(
        arguments.taint,
        arguments.taint_key,
        arguments.taint_limit,
        arguments.taint_setup_grace,
        arguments.taint_patience,
    )
    return Options(
        arguments.namespace or default_namespace,
        arguments.exporters_daemonset,
        policy,
        arguments.taint_repairers,
        arguments.exporters_interval,
        arguments.exporters_silence,
        arguments.dry_run,
    )


def start(arguments: argparse.Namespace, settings: Settings) -> int:
    """Runs the controller or the clean-up, and returns the exit status."""
    client = _api_client(arguments.kubeconfig)
    start_up.end()
    options = _options(arguments, client.namespace)
    ledger = arguments.taint_ledger or f"{options.daemon_set}-taints"
    api = (DryRunApi if options.dry_run else Api)(client, options.namespace, ledger)
    if arguments.clean_up:
        try:
            asyncio.run(_clean_up(api, options))
        except API_ERRORS as error:
            raise UserError(f"can't clean up: {explain(error)}") from None
        return 0

    credentials = _RenewedCredentials(arguments)
    exporter_client = ExporterClient(arguments.scheme, arguments.server_name, credentials, arguments.exporters_timeout)
    service = WebService(settings)
    service.listen()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    # Allow as many open files as possible, because each request to a silent exporter keeps a socket open.
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    logs.set_up(settings.log_level, settings.log_format)
    for library in ("httpx2", "httpcore2"):  # these libraries would log every request
        logging.getLogger(library).setLevel(logging.WARNING)
    return service.run(functools.partial(_serve, Cluster(options, api, exporter_client), service))


async def _serve(cluster: Cluster, service: WebService) -> None:
    controller, options = Controller(cluster), cluster.options
    service.start_serving(
        Routes(controller),
        daemonset=options.owner,
        taint=str(options.taint_policy.enabled).lower(),
        dry_run="true" if options.dry_run else "",
    )
    await service.work_until_stopped(controller.run())


async def _clean_up(api: Api, options: Options) -> None:
    """Cleans each node that this release of the chart manages, and prints the node's name."""
    nodes = [api.convert_node(each) async for each in api.client.list(core_v1.Node, chunk_size=PAGE_SIZE)]
    names = [node.name for node in nodes if node.record and node.record.owner == options.owner]
    for name in names:
        for tries_left in reversed(range(_CLEAN_UP_TRIES)):
            try:
                if node := await api.node(name):
                    await _clean_node(api, node)
                break
            except lightkube.ApiError as error:
                if http_status(error) != CONFLICT or not tries_left:
                    raise
        print(f"{name}: {'would be cleaned' if options.dry_run else 'cleaned'}")
    if not names:
        print(f"No node has a record of the DaemonSet {options.owner}. Check --namespace and --exporters.daemonset.")


async def _clean_node(api: Api, node: Node) -> None:
    """Removes the taint and the cordon first and the record last, so that an interrupted run can be repeated."""
    if (record := node.record) and record.taint:
        other_taints = decision.without_own_taints(node.taints, [record.taint.key])
        plan = Plan(replace(record, cordon=""), other_taints, node.is_cordoned and not record.owns_cordon)
        if plan.changes_spec_of(node):
            node = await api.set_spec(node, *plan)
    await api.set_condition(node, None, None, time.time())
