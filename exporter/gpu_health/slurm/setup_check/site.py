"""Gathers what the rules of `check-settings` look at. It needs neither root nor the Slurm controller."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gpu_health.common import host_list
from gpu_health.common.files import read_text
from gpu_health.config.settings import Settings
from gpu_health.model.status import GpuStatus
from gpu_health.slurm import slurm_conf
from gpu_health.slurm.conf_files import parse_line
from gpu_health.slurm.settings import HookSettings
from gpu_health.slurm.setup_check.advice import Change, ConfFile

_VERSION_TIMEOUT = 5.0


@dataclass
class Site:
    """The hooks' settings and Slurm's files, as this machine has them."""

    settings_file: Path
    settings: HookSettings
    daemon_settings: Settings
    gpus: list[GpuStatus]  # It is empty if no daemon has answered.
    slurm: ConfFile

    @cached_property
    def cgroup(self) -> ConfFile:
        return ConfFile(self.slurm.path.with_name("cgroup.conf"))

    @cached_property
    def conf(self) -> slurm_conf.SlurmConf:
        """Returns Slurm's configuration as the hooks on this node read it."""
        return slurm_conf.read(str(self.slurm.path), os.environ.get("SLURMD_NODENAME") or self._node_of_this_host())

    @cached_property
    def release(self) -> tuple[int, int] | None:
        """Returns Slurm's release, such as (24, 5), or None if it is not known."""
        with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
            done = subprocess.run(
                ["sinfo", "--version"],
                env={"PATH": self.settings.path, "SLURM_CONF": str(self.slurm.path)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_VERSION_TIMEOUT,
            )
            if found := re.match(rb"slurm\S* ([0-9]{2})\.([0-9]{2})", done.stdout):
                return int(found[1]), int(found[2])
        return None

    def is_older_than(self, release: tuple[int, int]) -> bool:
        """Says whether Slurm is known to be older than this release."""
        return self.release is not None and self.release < release

    def write_setting(self, key: str, value: object | None) -> Change:
        """Returns the change that sets a key of the hooks' settings, or that removes it if the value is None."""
        start = re.compile(rf"\s*{key.replace('-', '[-_]')}\s*[=:]", re.IGNORECASE)
        lines = enumerate(read_text(self.settings_file).splitlines(), 1)
        places = [f"{self.settings_file}:{number}" for number, line in lines if start.match(line)]
        if value is None:
            return Change(f"Remove {' and '.join(places) or key}.")
        return Change(f"Change {places[-1]} to:" if places else f"Add to {self.settings_file}:", f"{key} = {value}")

    def _node_of_this_host(self) -> str:
        host = socket.gethostname().partition(".")[0]
        for hosts in self.slurm.every("NodeHostname"):
            with contextlib.suppress(ValueError):
                if host_list.contains(hosts.value, host):
                    names = host_list.expand(parse_line(hosts.line).get("nodename", ""))
                    return dict(zip(host_list.expand(hosts.value), names, strict=False)).get(host, host)
        return host
