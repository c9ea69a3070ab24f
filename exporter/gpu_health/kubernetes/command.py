"""`kubernetes`: the controller that keeps a condition on each GPU node and, if asked, a taint."""

from __future__ import annotations

import argparse
import importlib.util
import re
import signal
import sys

from gpu_health.children.launcher import Launcher
from gpu_health.client import remote
from gpu_health.common.errors import BadSetting
from gpu_health.config import loading
from gpu_health.config.arguments import Parser, checked
from gpu_health.config.values import parse_duration, parse_timeout

_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_NAME = rf"(?=[^/]{{1,253}}(/|$)){_LABEL}(\.{_LABEL})*"
_EXTRA = ("lightkube", "httpx2", "msgspec", "anyio")


def _name(text: str) -> str:
    if not re.fullmatch(_NAME, text):
        raise ValueError("expected a name of lower-case letters, digits, - and .")
    return text


def _key(text: str) -> str:
    if not re.fullmatch(rf"({_NAME}/)?[A-Za-z0-9]([\w.-]{{0,61}}[A-Za-z0-9])?", text, re.ASCII):
        raise ValueError("expected a key such as example.com/gpu-unavailable")
    if text.startswith(("nvidia.com/", "node.kubernetes.io/")):
        raise ValueError("expected a key of your own, as pods are given tolerations for those unasked")
    return text


def _share(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,3})?%", text) or not 0 < float(text[:-1]) <= 100:
        raise ValueError("expected a share above 0% and up to 100%, such as 10%")
    return float(text[:-1]) / 100


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"expected a regular expression ({error.msg})") from None


_FLAGS = {
    "the cluster": [
        ("namespace", "NAME", _name, None, "The exporters'. Default: the pod's own, or the kubeconfig's."),
        ("exporters.daemonset", "NAME", _name, "gpu-health-exporter", "Only its pods are believed."),
        ("exporters.interval", "DURATION", parse_timeout, "10s", "How often each is read."),
        ("exporters.timeout", "DURATION", parse_timeout, "4s", "For each request."),
        ("exporters.silence", "DURATION", parse_duration, "1m", "With no answer for so long, a node is Unknown."),
    ],
    "tainting": [
        ("taint.limit", "SHARE", _share, "10%", "The most GPU nodes to taint; always at least one."),
        ("taint.key", "KEY", _key, "gpu-health-exporter/unavailable", "The taint is KEY=auto:NoSchedule."),
        ("taint.setup-grace", "DURATION", parse_duration, "10m", "To wait for a driver or for MIG instances."),
        ("taint.patience", "DURATION", parse_duration, "30m", "With no evidence for so long, an admin is called."),
        ("taint.repairers", "REGEX", _pattern, "nvidia|(gpu|node)-feature-discovery",
         "The names of DaemonSets whose pods are never kept off."),
        ("taint.ledger", "NAME", _name, None,
         "The ConfigMap in which replicas count taints. Default: the DaemonSet's name and -taints."),
    ],
}  # fmt: skip


def _parser() -> Parser:
    parser = Parser("kubernetes", epilog="Exit status: 0; 1 if it can't listen or clean up; 2 for bad settings.")
    parser.add_argument("--taint", action="store_true", help="Keep new pods off a node while a GPU is unavailable.")
    parser.add_argument("--dry-run", action="store_true", help="Log and count what it would do, and write nothing.")
    parser.add_argument("--clean-up", action="store_true", help="Take all of its own off the nodes, and exit.")
    parser.add_argument("--kubeconfig", metavar="FILE", help="Default: the pod's account, $KUBECONFIG, ~/.kube/config.")
    for title, flags in _FLAGS.items():
        group = parser.add_argument_group(title)
        for flag, kind, parse, default, help in flags:
            help += " Default: %(default)s." if default else ""
            name = re.sub(r"[.-]", "_", flag)
            group.add_argument(f"--{flag}", dest=name, metavar=kind, type=checked(parse), default=default, help=help)
    group = parser.add_argument_group("reaching exporters behind TLS or a login")
    group.add_argument("--url.scheme", dest="scheme", choices=("http", "https"), default="http", help="Default: http.")
    group.add_argument("--url.server-name", dest="server_name", default="", metavar="NAME",
                       help="The name in their certificate. Default: each pod's address.")  # fmt: skip
    remote.add_credential_flags(group)
    loading.add_flags(parser, shown=False)
    return parser


def run(argv: list[str], launcher: Launcher) -> int:
    arguments: argparse.Namespace = _parser().parse_args(argv)
    settings = loading.load(arguments)
    if settings.demo:
        raise BadSetting("--demo: the controller has none; --dry-run shows what it would do")
    if arguments.scheme == "http" and (arguments.ca_file or arguments.cert_file or arguments.server_name):
        raise BadSetting("a certificate or a server name needs --url.scheme=https")
    if not all(map(importlib.util.find_spec, _EXTRA)):
        raise BadSetting(
            "kubernetes needs the controller extra, which only the image comes with; "
            "or in a clone: pip install '.[controller]'"
        )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # until the main loop takes it over
    from gpu_health.kubernetes import start

    return start.start(arguments, settings)
