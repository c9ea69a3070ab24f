"""Turns the flags --url, --nodes and --nodes.file into the list of daemons that a command asks."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult

from gpu_health.client.remote import DEFAULT_PORT, describe, parse_url
from gpu_health.common import host_list
from gpu_health.common.errors import BadSetting
from gpu_health.common.text import printable
from gpu_health.config.arguments import checked
from gpu_health.config.values import parse_timeout

# Matches a host name, an IPv4 address, or an IPv6 address in brackets. A plain number does not match, although a
# resolver would accept it as an address.
_HOST = re.compile(r"(?![0-9.]+$)\w[\w.-]{0,252}|[0-9]{1,3}(\.[0-9]{1,3}){3}|\[[0-9a-fA-F.]*:[\w:.%]+\]", re.ASCII)


class DaemonTarget(NamedTuple):
    """A daemon to ask, and the name to show for it."""

    name: str  # the name as the user gave it, without a URL's scheme and login
    url: SplitResult


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("asking many daemons")
    group.add_argument("--nodes", action="append", default=[], metavar="LIST",
                       help="A Slurm host list, such as 'gpu[01-16,20]'. "
                       "An entry may also be host:port or a URL.")  # fmt: skip
    group.add_argument("--nodes.file", dest="node_files", action="append", default=[], metavar="FILE",
                       help="A file with a host list on each line, or a table with a node column. "
                       "Use - for stdin.")  # fmt: skip
    group.add_argument("--nodes.url", dest="node_url", metavar="PATTERN",
                       help=f"A node's address, with {{}} for its name. Default: http://{{}}:{DEFAULT_PORT}, "
                       "or https with --url.ca-file or --url.cert-file.")  # fmt: skip
    group.add_argument("--nodes.timeout", dest="node_timeout", type=checked(parse_timeout), default=3.0,
                       metavar="DURATION", help="How long each node has to answer. Default: 3s.")  # fmt: skip


def _has_ranges(url: str) -> bool:
    return bool(host_list.RANGES.search(url.rpartition("@")[2]))


def is_fleet(arguments: argparse.Namespace) -> bool:
    """Says whether the command answers as for many nodes.

    The answer depends on the flags and not on the number of nodes, so a script gets the same format from a list that
    has only one node.
    """
    return bool(
        arguments.nodes or arguments.node_files or len(arguments.urls) > 1 or any(map(_has_ranges, arguments.urls))
    )


def targets(arguments: argparse.Namespace) -> list[DaemonTarget]:
    """Returns the daemons that the flags name, without duplicates. Raises BadSetting."""
    if arguments.node_url is not None and not is_fleet(arguments):
        raise BadSetting("--nodes.url: this flag needs --nodes or --nodes.file")
    pattern = url_pattern(arguments)
    found: dict[str, DaemonTarget] = {}

    def add(source: str, new: Iterable[DaemonTarget]) -> None:
        count = 0
        try:
            for name, url in new:
                found.setdefault(describe(url._replace(netloc=url.netloc.lower())), DaemonTarget(name, url))
                count += 1
                if len(found) > host_list.MAX_NODES or count > 10 * host_list.MAX_NODES:
                    raise ValueError(f"the list is longer than the limit of {host_list.MAX_NODES} nodes")
        except ValueError as error:
            raise BadSetting(f"{source}: {error}") from None
        if not count:  # An empty list, as from a script's unset variable, must not look like a healthy fleet.
            raise BadSetting(f"{source}: the list names no node")

    for text in arguments.urls:
        add("--url", _of_url(text, pattern))
    for text in arguments.nodes:
        add("--nodes", _of_list(text, pattern))
    for name in arguments.node_files:
        add(f"--nodes.file: {printable(name)}", _of_file(name, pattern))
    return list(found.values())


def url_pattern(arguments: argparse.Namespace, port: int = DEFAULT_PORT) -> str:
    """Returns the pattern of a node's URL, with {} in place of the node's name."""
    scheme = "https" if arguments.ca_file or arguments.cert_file else "http"
    pattern: str | None = arguments.node_url
    if pattern is None:
        return f"{scheme}://{{}}:{port}"
    try:
        if "{}" in pattern and parse_url(pattern.replace("{}", "node")):
            return pattern if "://" in pattern else f"{scheme}://{pattern}"
    except ValueError:
        pass
    raise BadSetting("--nodes.url: expected an address with {} for the node's name, such as https://{}:9723")


def of_node(name: str, address: str, pattern: str) -> DaemonTarget:
    """Returns the daemon of a node whose address is known. Raises ValueError for a bad address."""
    return DaemonTarget(name, parse_url(pattern.replace("{}", f"[{address}]" if ":" in address else address)))


def _of_address(address: str) -> DaemonTarget:
    url = parse_url(address)
    return DaemonTarget(describe(url).partition("://")[2].removesuffix("/status.json"), url)


def _of_entry(entry: str, pattern: str) -> DaemonTarget:
    if _HOST.fullmatch(entry):
        return DaemonTarget(entry, parse_url(pattern.replace("{}", entry)))
    if "://" in entry:
        return _of_address(entry)
    if (with_port := re.fullmatch(r"([^/]+):[0-9]+(/.*)?", entry)) and _HOST.fullmatch(with_port[1]):
        return _of_address(f"{pattern.partition('://')[0]}://{entry}")
    shown = printable(entry.rpartition("@")[2], 80)  # The text before an @ may be a password.
    raise ValueError(f"expected a node's name, host:port or a URL, not {shown!r}")


def _of_url(text: str, pattern: str) -> Iterator[DaemonTarget]:
    if not _has_ranges(text):
        yield _of_address(text)
        return
    login, at, rest = text.rpartition("@")
    for entry in host_list.expand(rest):
        yield _of_entry(login + at + entry, pattern)


def _of_list(text: str, pattern: str) -> Iterator[DaemonTarget]:
    return (_of_entry(entry, pattern) for entry in host_list.expand(text))


def _of_file(name: str, pattern: str) -> Iterator[DaemonTarget]:
    from gpu_health.config.yaml_file import read_small_file  # A single --url does not need this slow import.

    try:
        data = read_small_file(Path("/dev/stdin" if name == "-" else name))
    except BadSetting as error:
        raise BadSetting(f"--nodes.file: {error}") from None
    for number, text in host_list.in_file(data):
        try:
            yield from _of_list(text, pattern)
        except ValueError as error:
            raise ValueError(f"line {number}: {error}") from None
