"""Reads what slurm.conf, gres.conf and cgroup.conf say about this node's GPUs.

Reading the files puts no load on the Slurm controller.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gpu_health.common import host_list
from gpu_health.common.files import read_text

# The last folder is the one that Slurm uses in its "configless" mode.
USUAL_FOLDERS = ("/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc", "/run/slurm/conf")
_MAX_FILE_SIZE = 16 * 2**20
_MAX_INCLUDE_DEPTH = 8
_PAIR = re.compile(r'(?<![^\s])(\w+)\s*=\s*(?:"([^"]*)"|(\S*))')
_SHARING = {"shard", "mps"}

Line = dict[str, str]  # the KEY=VALUE pairs of one line, with the keys in lower case


class Resource(NamedTuple):
    """One entry of a node's Gres=, such as gpu:h100:4."""

    name: str
    type: str
    amount: int


class GpuLine(NamedTuple):
    """A Name=gpu line of gres.conf."""

    type: str
    files: tuple[str, ...]  # a device file for each GPU that Slurm counts; a MIG instance has its GPU's file


@dataclass(frozen=True)
class SlurmConf:
    """Slurm's configuration of this node's GPUs."""

    # The node's Gres. It is None if slurm.conf does not list the node, as with dynamic nodes.
    resources: tuple[Resource, ...] | None = None
    gpu_lines: tuple[GpuLine, ...] = ()
    autodetect: str = ""
    lists_sharing: bool = False  # True if gres.conf lists shards or MPS
    leaves_devices_open: bool = False  # True if cgroup.conf does not restrict a job to its own GPUs

    @property
    def shares_gpus(self) -> bool:
        """Says whether Slurm may give one GPU to several jobs.

        The answer is also True if the node's Gres is unknown.
        """
        return self.lists_sharing or self.resources is None or any(entry.name in _SHARING for entry in self.resources)

    @property
    def has_other_vendor(self) -> bool:
        files = [file for line in self.gpu_lines for file in line.files]
        return self.autodetect in ("rsmi", "oneapi", "nrt") or any(file.startswith("/dev/dri/") for file in files)


def parse_resources(gres: str) -> tuple[Resource, ...]:
    """Parses the value of Gres= in slurm.conf, or the same value from sinfo, which adds sockets in parentheses."""
    resources = []
    for entry in filter(None, re.sub(r"\([^()]*\)", "", gres.lower()).split(",")):
        name, *rest = entry.replace(":no_consume", "").split(":")
        amount = int(rest.pop()) if rest and re.fullmatch(r"[0-9]{1,9}", rest[-1]) else 1
        resources.append(Resource(name, rest[0] if rest else "", amount))
    return tuple(resources)


def count_gpus(resources: tuple[Resource, ...] | None) -> int:
    return sum(entry.amount for entry in resources or () if entry.name == "gpu")


def read(slurm_conf: str, node: str) -> SlurmConf:
    """Reads the node's configuration. Anything that can't be read or parsed keeps the default of its field."""
    usual = (f"{folder}/slurm.conf" for folder in USUAL_FOLDERS)
    if not (found := slurm_conf or next(filter(os.path.exists, usual), "")):
        return SlurmConf()
    path = Path(found)
    cgroup = path.with_name("cgroup.conf")
    constrains = _last(list(_lines(cgroup, "constraindevices")), "constraindevices") in ("yes", "true", "up", "1")
    leaves_open = os.path.exists(cgroup) and not constrains
    try:
        gres = [line for line in _lines(path.with_name("gres.conf"), "") if _applies(line, node)]
        own = [line for line in gres if "nodename" in line]
        return SlurmConf(
            _resources(list(_lines(path, "nodename")), node),
            tuple(_gpu_line(line) for line in gres if line.get("name", "").lower() == "gpu"),
            _last(own, "autodetect") or _last([line for line in gres if "name" not in line], "autodetect"),
            any(line.get("name", "").lower() in _SHARING for line in gres),
            leaves_open,
        )
    except ValueError:
        return SlurmConf(leaves_devices_open=leaves_open)


def _lines(path: Path, wanted: str, depth: int = 0) -> Iterator[Line]:
    """Yields the parsed lines of a file that match the pattern `wanted`, and follows Include lines."""
    text = re.sub(r"(?<!\\)#.*", "", read_text(path, _MAX_FILE_SIZE))
    is_wanted = re.compile(wanted, re.IGNORECASE).search
    for line in map(str.strip, re.sub(r"\\[ \t\r]*\n", "", text).splitlines()):
        if line[:8].lower() in ("include ", "include\t") and depth < _MAX_INCLUDE_DEPTH:
            name = line[8:].strip().replace("%c", os.environ.get("SLURM_CLUSTER_NAME", "%c"))
            for included in sorted(glob.glob(str(path.parent / name))):
                yield from _lines(Path(included), wanted, depth + 1)
        elif line and is_wanted(line):
            yield {key.lower(): quoted or bare for key, quoted, bare in _PAIR.findall(line)}


def _last(lines: list[Line], key: str) -> str:
    """Returns the last value of a key in lower case, or "" if no line has the key."""
    return next((line[key].lower() for line in reversed(lines) if key in line), "")


def _applies(line: Line, node: str) -> bool:
    return "nodename" not in line or host_list.contains(line["nodename"], node)


def _resources(lines: list[Line], node: str) -> tuple[Resource, ...] | None:
    default = ""
    for line in lines:
        if line.get("nodename", "").upper() == "DEFAULT":
            default = line.get("gres", default)
        elif "nodename" in line and _applies(line, node):
            return parse_resources(line.get("gres", default))
    return None


def _gpu_line(line: Line) -> GpuLine:
    files = tuple(host_list.expand(line.get("file", line.get("files", ""))))
    files = files or tuple(host_list.expand(line.get("multiplefiles", "")))[:1]
    return GpuLine(line.get("type", "").lower(), files)
