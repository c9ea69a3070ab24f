"""What slurm.conf, gres.conf and cgroup.conf say of this node's GPUs. Reading them costs the controller nothing."""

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

USUAL_FOLDERS = ("/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc", "/run/slurm/conf")  # the last when configless
_MAX_FILE_SIZE = 16 * 2**20
_MAX_INCLUDE_DEPTH = 8
_PAIR = re.compile(r'(?<![^\s])(\w+)\s*=\s*(?:"([^"]*)"|(\S*))')
_SHARING = {"shard", "mps"}

Line = dict[str, str]  # its keys are in lower case


class Resource(NamedTuple):
    """One entry of a node's Gres=, such as gpu:h100:4."""

    name: str
    type: str
    amount: int


class GpuLine(NamedTuple):
    """A Name=gpu line of gres.conf."""

    type: str
    files: tuple[str, ...]  # one for each of Slurm's GPUs; for a MIG instance, that of its GPU


@dataclass(frozen=True)
class SlurmConf:
    resources: tuple[Resource, ...] | None = None  # None if slurm.conf doesn't have the node, as with dynamic nodes
    gpu_lines: tuple[GpuLine, ...] = ()
    autodetect: str = ""
    lists_sharing: bool = False  # gres.conf has shards or MPS
    leaves_devices_open: bool = False  # cgroup.conf doesn't keep a job to its own GPUs

    @property
    def shares_gpus(self) -> bool:
        """Also when that is not known."""
        return self.lists_sharing or self.resources is None or any(entry.name in _SHARING for entry in self.resources)

    @property
    def has_other_vendor(self) -> bool:
        files = [file for line in self.gpu_lines for file in line.files]
        return self.autodetect in ("rsmi", "oneapi", "nrt") or any(file.startswith("/dev/dri/") for file in files)


def parse_resources(gres: str) -> tuple[Resource, ...]:
    """From slurm.conf's Gres=, or from sinfo, which adds sockets in parentheses."""
    resources = []
    for entry in filter(None, re.sub(r"\([^()]*\)", "", gres.lower()).split(",")):
        name, *rest = entry.replace(":no_consume", "").split(":")
        amount = int(rest.pop()) if rest and re.fullmatch(r"[0-9]{1,9}", rest[-1]) else 1
        resources.append(Resource(name, rest[0] if rest else "", amount))
    return tuple(resources)


def count_gpus(resources: tuple[Resource, ...] | None) -> int:
    return sum(entry.amount for entry in resources or () if entry.name == "gpu")


def read(slurm_conf: str, node: str) -> SlurmConf:
    """What can't be read or understood stays unknown."""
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
    """Those that have a key which matches `wanted`, with included files in place."""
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
