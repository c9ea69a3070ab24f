"""The flags of `kubernetes`, the controller that sets a condition on each GPU node and can taint unfit nodes."""

from __future__ import annotations

import argparse
import importlib.util
import re

from gpu_health.children.launcher import Launcher
from gpu_health.client import remote
from gpu_health.common.errors import BadSetting
from gpu_health.config import loading
from gpu_health.config.arguments import Parser, checked
from gpu_health.config.values import parse_duration, parse_share, parse_timeout

_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_NAME = rf"(?=[^/]{{1,253}}(/|$)){_LABEL}(\.{_LABEL})*"
_EXTRA_PACKAGES = ("lightkube", "httpx2", "msgspec", "anyio")


def _name(text: str) -> str:
    if not re.fullmatch(_NAME, text):
        raise ValueError("expected a name of lower-case letters, digits, - and .")
    return text


def _key(text: str) -> str:
    if not re.fullmatch(rf"({_NAME}/)?[A-Za-z0-9]([\w.-]{{0,61}}[A-Za-z0-9])?", text, re.ASCII):
        raise ValueError("expected a key such as example.com/gpu-unavailable")
    if text.startswith(("nvidia.com/", "node.kubernetes.io/")):
        raise ValueError("expected a key of your own, because pods often tolerate keys with this prefix automatically")
    return text


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"expected a regular expression ({error.msg})") from None


# For each group of the help: the flag, the kind of its value, its parser, its default and its help text.
_FLAGS = {
    "the cluster": [
        ("namespace", "NAME", _name, None,
         "The exporters' namespace. Default: the namespace of the controller's pod, or of the kubeconfig."),
        ("exporters.daemonset", "NAME", _name, "gpu-health-exporter",
         "The exporters' DaemonSet. The controller trusts only its pods."),
        ("exporters.interval", "DURATION", parse_timeout, "10s", "How often each exporter is polled."),
        ("exporters.timeout", "DURATION", parse_timeout, "4s", "How long one request to an exporter may take."),
        ("exporters.silence", "DURATION", parse_duration, "1m",
         "How long an exporter may be silent before its node's condition becomes Unknown."),
    ],
    "tainting": [
        ("taint.limit", "SHARE", parse_share, "10%",
         "The largest share of the GPU nodes to taint. The limit is never less than one node."),
        ("taint.key", "KEY", _key, "gpu-health-exporter/unavailable", "The taint is KEY=auto:NoSchedule."),
        ("taint.setup-grace", "DURATION", parse_duration, "10m",
         "How long a node may lack its driver or its MIG instances before it is tainted."),
        ("taint.patience", "DURATION", parse_duration, "30m",
         "How long to wait for a passed probe after a fault has ended, before asking for an admin."),
        ("taint.repairers", "REGEX", _pattern, "nvidia|(gpu|node)-feature-discovery",
         "Matches the names of the DaemonSets that repair a node. The taint is suspended if it blocks their pods."),
        ("taint.ledger", "NAME", _name, None,
         "The ConfigMap in which replicas count taints. Default: the DaemonSet's name followed by -taints."),
    ],
}  # fmt: skip


def _parser() -> Parser:
    parser = Parser(
        "kubernetes",
        epilog="Exit status: 0 after SIGTERM or a clean-up; 1 if it can't listen or clean up; 2 for bad settings.",
    )
    parser.add_argument("--taint", action="store_true", help="Keep new pods off a node while it is unfit for jobs.")
    parser.add_argument("--dry-run", action="store_true", help="Log and count the changes, but write nothing.")
    parser.add_argument(
        "--clean-up", action="store_true", help="Remove the controller's taints, conditions and annotations, and exit."
    )
    parser.add_argument(
        "--kubeconfig",
        metavar="FILE",
        help="How to reach the cluster. Default: the pod's service account, else $KUBECONFIG, else ~/.kube/config.",
    )
    for title, flags in _FLAGS.items():
        group = parser.add_argument_group(title)
        for flag, kind, parse, default, help in flags:
            help += " Default: %(default)s." if default else ""
            name = re.sub(r"[.-]", "_", flag)
            group.add_argument(f"--{flag}", dest=name, metavar=kind, type=checked(parse), default=default, help=help)
    group = parser.add_argument_group("reaching exporters behind TLS or a login")
    group.add_argument("--url.scheme", dest="scheme", choices=("http", "https"), default="http", help="Default: http.")
    group.add_argument("--url.server-name", dest="server_name", default="", metavar="NAME",
                       help="The name in the exporters' certificate. Default: each pod's address.")  # fmt: skip
    remote.add_credential_flags(group)
    loading.add_flags(parser, shown=False)
    return parser


def run(argv: list[str], launcher: Launcher) -> int:
    arguments: argparse.Namespace = _parser().parse_args(argv)
    settings = loading.load(arguments)
    if settings.demo:
        raise BadSetting("--demo: the controller has no demo; use --dry-run to see what the controller would do")
    if arguments.scheme == "http" and (arguments.ca_file or arguments.cert_file or arguments.server_name):
        raise BadSetting("a certificate or a server name needs --url.scheme=https")
    if not all(map(importlib.util.find_spec, _EXTRA_PACKAGES)):
        raise BadSetting(
            "kubernetes needs the controller extra. Use the container image, which includes it, "
            "or run this in a clone of the repository: pip install '.[controller]'"
        )
    from gpu_health.web.serving import handle_signals_during_start

    if not arguments.clean_up:
        handle_signals_during_start()
    # This import is slow and needs the controller extra, so it comes last.
    from gpu_health.kubernetes import start

    return start.start(arguments, settings)
