"""Reads what slurm.conf, gres.conf and cgroup.conf say about this node's GPUs and about the hooks."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpu_health.common import host_list
from gpu_health.slurm.conf_files import Line, find_slurm_conf, last_values, read_lines

_SHARING = {"shard", "mps"}
_YES = ("yes", "true", "up", "1")
_NOT_GLOBAL = {"nodename", "nodeset", "partitionname", "downnodes"}  # A line with such a key is about some nodes only.
_NVIDIA_FILE = re.compile(r"nvidia[0-9]+")
_NVIDIA_MAJOR = 195  # the major device number of /dev/nvidiaN
_MAX_LINKS = 8


class Resource(NamedTuple):
    """One entry of a node's Gres=, such as gpu:h100:4."""

    name: str
    type: str
    amount: int


class GpuLine(NamedTuple):
    """A Name=gpu line of gres.conf."""

    type: str
    # A device file for each GPU that Slurm counts. A MIG instance has its GPU's file. A link to an NVIDIA GPU, or any
    # other name for it, is replaced by /dev/nvidiaN.
    files: tuple[str, ...]


@dataclass(frozen=True)
class SlurmConf:
    """Slurm's configuration, as far as it matters to the hooks on this node."""

    # The node's Gres. It is None if slurm.conf does not list the node, as with dynamic nodes.
    resources: tuple[Resource, ...] | None = None
    gpu_lines: tuple[GpuLine, ...] = ()
    autodetect: str = ""
    lists_sharing: bool = False  # True if gres.conf lists shards or MPS
    # Whether Slurm lets a job open only its own GPUs. It is None if slurm.conf was not found.
    constrains_devices: bool | None = None
    options: Mapping[str, str] = field(default_factory=dict)  # the settings of the whole cluster, in lower case

    @property
    def files(self) -> list[str]:
        return [file for line in self.gpu_lines for file in line.files]

    @property
    def shares_gpus(self) -> bool:
        """Says whether Slurm may give one GPU to several jobs.

        The answer is also True if the node's Gres is unknown.
        """
        return self.lists_sharing or self.resources is None or any(entry.name in _SHARING for entry in self.resources)

    @property
    def has_nvidia_gpus(self) -> bool | None:
        """Says whether Slurm gives this node NVIDIA GPUs. Returns None if the configuration does not show that."""
        has_other_vendor = self.autodetect in ("rsmi", "oneapi", "nrt") or any(
            file.startswith("/dev/dri/") for file in self.files
        )
        if has_other_vendor or (self.resources is not None and not count_gpus(self.resources)):
            return False
        names_nvidia = self.autodetect in ("nvml", "nvidia") or any(map(is_nvidia_file, self.files))
        return True if names_nvidia and self.resources is not None else None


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


def is_nvidia_file(path: str) -> bool:
    return bool(_NVIDIA_FILE.fullmatch(os.path.basename(path)))


def read(slurm_conf: str, node: str) -> SlurmConf:
    """Reads the node's configuration. Anything that can't be read or parsed keeps the default of its field."""
    if not (path := find_slurm_conf(slurm_conf)):
        return SlurmConf()
    lines = list(read_lines(path))
    options = last_values(line for line in lines if _NOT_GLOBAL.isdisjoint(line))
    cgroup = last_values(read_lines(path.with_name("cgroup.conf")))
    # ConstrainDevices has no effect without the task plugin for cgroups.
    constrains = "cgroup" in options.get("taskplugin", "") and cgroup.get("constraindevices") in _YES
    conf = SlurmConf(constrains_devices=constrains, options=options)
    try:
        gres = [line for line in read_lines(path.with_name("gres.conf")) if _applies(line, node)]
        for_every_node = last_values(line for line in gres if "name" not in line)
        for_this_node = last_values(line for line in gres if "nodename" in line)
        return replace(
            conf,
            resources=_resources(lines, node),
            gpu_lines=tuple(_gpu_line(line) for line in gres if line.get("name", "").lower() == "gpu"),
            autodetect=(for_every_node | for_this_node).get("autodetect", ""),
            lists_sharing=any(line.get("name", "").lower() in _SHARING for line in gres),
        )
    except ValueError:  # A list of hosts or files is malformed.
        return conf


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
    return GpuLine(line.get("type", "").lower(), tuple(map(_standard_name, files)))


def _standard_name(path: str) -> str:
    """Returns /dev/nvidiaN if the path leads to that GPU's device file. Otherwise it returns the path unchanged.

    Slurm goes by the file's device number, so that number comes first. The names along a chain of links still identify
    a GPU whose device file is missing.
    """
    with contextlib.suppress(OSError, ValueError):
        if os.major(device := os.stat(path).st_rdev) == _NVIDIA_MAJOR:
            return f"/dev/nvidia{os.minor(device)}"
    chain = [path]
    while len(chain) <= _MAX_LINKS and os.path.islink(chain[-1]):
        chain.append(os.path.join(os.path.dirname(chain[-1]), os.readlink(chain[-1])))
    return next((f"/dev/{os.path.basename(name)}" for name in reversed(chain) if is_nvidia_file(name)), path)
