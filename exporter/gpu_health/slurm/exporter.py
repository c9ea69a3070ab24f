"""How the Slurm hooks reach the GPUs: through the daemon where it answers, else by themselves."""

from __future__ import annotations

import argparse
import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from gpu_health.children.launcher import Launcher
from gpu_health.client import remote
from gpu_health.client.probes import probe_now
from gpu_health.common.errors import BadSetting, CannotTell
from gpu_health.config.arguments import Parser
from gpu_health.config.values import SYSTEM_STATE_FOLDER, default_state_folder
from gpu_health.model.facts import Claim
from gpu_health.model.status import Status
from gpu_health.slurm.hook import Probed
from gpu_health.slurm.log import Log
from gpu_health.slurm.settings import HookSettings, exporter_command
from gpu_health.sources import host
from gpu_health.state import pauses, qualify_runs
from gpu_health.state.folder import StateFolder

if TYPE_CHECKING:
    from gpu_health.config.settings import Settings
    from gpu_health.history.query import Query
    from gpu_health.model.history import HistoryDocument

_DAEMON_SHARE = 0.25  # of the time; the rest is for a check of our own
_WINDING_UP = 0.3  # for ending the children of such a check


class DaemonSettings:
    """Loading them takes as long as all the rest of a Prolog, which beside a daemon needs only two paths."""

    def __init__(self, flags: Sequence[str]) -> None:
        self.flags = flags
        self.folder = StateFolder(self._path("--state.dir", SYSTEM_STATE_FOLDER))
        self.procfs = self._path("--path.procfs", Path("/proc"))
        self.loaded: Settings | None = None

    def load(self) -> Settings:
        if not self.loaded:
            from gpu_health.config import loading

            loading.add_flags(parser := Parser("slurm"), shown=False)
            try:
                self.loaded = loading.load(parser.parse_args(_without_help(self.flags)))
            except BadSetting as error:
                # The mistake is reported there, so it must be where a daemon would be.
                self.folder = StateFolder(self._path("--state.dir", default_state_folder()))
                raise BadSetting(f"daemon-flags: {error}") from None
            self.folder, self.procfs = StateFolder(self.loaded.state_path), self.loaded.path_procfs
        return self.loaded

    def has_daemon(self) -> bool:
        try:
            return self.folder.has_daemon()
        except OSError:
            return False

    def _path(self, wanted: str, default: Path) -> Path:
        words = [word for flag in self.flags for word in flag.split("=", 1)]
        given = [value for flag, value in itertools.pairwise(words) if flag == wanted]
        return Path(given[-1]) if given else default


def url_arguments(settings: HookSettings) -> argparse.Namespace:
    parser = Parser("slurm")
    remote.add_flags(parser)
    try:
        return parser.parse_args([f"--url={settings.url}", *_without_help(settings.url_flags)])
    except BadSetting as error:
        raise BadSetting(f"url or url-flags: {error}") from None


def _without_help(flags: Sequence[str]) -> Sequence[str]:
    """argparse would exit 0 over these, as if the hook had run."""
    if unwanted := {"-h", "--help", "--version"}.intersection(flags):
        raise BadSetting(f"{unwanted.pop()} is not a setting")
    return flags


class NodeExporter:
    def __init__(
        self, hook_settings: HookSettings, file: Path | None, daemon: DaemonSettings, launcher: Launcher, log: Log
    ) -> None:
        self._hook_settings, self._file = hook_settings, file
        self._daemon, self._launcher, self._log = daemon, launcher, log
        self._accepts_demo = hook_settings.accept_demo
        self._url = url_arguments(hook_settings) if hook_settings.url else None
        self._from_daemon: Status | None = None
        self._from_here: Status | None = None
        self.trouble = ""  # a mistake that we can work around

    @property
    def is_inside_job(self) -> bool:
        return host.in_slurm_job(self._daemon.procfs)

    def look(self, deadline: float, probes: bool = False) -> Status:
        if self._url:
            try:
                return self._ask_daemon(self._url, (deadline - time.monotonic()) * _DAEMON_SHARE)
            except CannotTell as error:
                self._log.warning(f"checking without the daemon: {error}")
                self._url = self._from_daemon = None
        self._from_here = self._check(deadline, probes)
        return self._from_here

    def look_from_here(self, deadline: float) -> Status:
        return self._from_here or self._check(deadline, probes=False)

    def probe(self, names: Sequence[str], claim: Claim, deadline: float) -> Probed:
        answer = probe_now(self._daemon.folder, self._daemon.load, self._launcher, names, claim, deadline)
        status = self._accepted(answer.status)
        if not answer.is_from_daemon:
            status = self._with_daemons_conditions(self._without_job_indices(status))
        return Probed(status, answer.outcomes, answer.held_by)

    def history(self, query: Query, deadline: float) -> HistoryDocument:
        from gpu_health.commands import history  # only an Epilog that writes AdminComments needs it

        if self._url:
            return history.ask_daemon(self._url, self._url.url, query, deadline - time.monotonic())
        try:
            return history.read(self._daemon.folder, query)
        except PermissionError as error:
            raise CannotTell(f"the history: {error.strerror}") from None

    def pause_probes(self, names: Sequence[str], seconds: float | None) -> None:
        """The daemon need not be told, and might not answer: it reads the pauses before it makes a context."""
        try:
            pauses.add(self._daemon.folder, True, seconds, while_alive=seconds is None, gpus=names)
        except OSError as error:
            self.trouble = f"can't write a pause to {self._daemon.folder.path}: {error.strerror}"

    def is_qualifying(self) -> bool:
        return any(run.is_going for run in qualify_runs.current(self._daemon.folder))

    def qualify_command(self, names: Sequence[str]) -> list[str]:
        program = exporter_command(self._hook_settings) or self._hook_settings.exporter
        config = [f"--slurm.config={self._file}"] if self._file else []
        return [*program, "qualify", *self._daemon.flags, *config, f"--gpus={','.join(names)}"]

    def _ask_daemon(self, url: argparse.Namespace, timeout: float) -> Status:
        document = remote.fetch_status(url, timeout)
        if not (isinstance(document, dict) and document.keys() >= {"demo", "ready", "conditions", "gpus"}):
            raise CannotTell(f"{remote.describe(url.url)} is not this exporter's status document")
        self._from_daemon = self._accepted(document)
        if not self._daemon.has_daemon():
            self.trouble = "probes and pauses miss the daemon; daemon-flags must name its state folder"
        return self._from_daemon

    def _check(self, deadline: float, probes: bool) -> Status:
        from gpu_health.client.local import take_look  # slow to import, and not needed beside a daemon

        settings = self._daemon.load()
        settings = settings if probes else settings.model_copy(update={"probe_interval": 0})
        document, _ = take_look(settings, self._launcher, [], deadline - _WINDING_UP)
        return self._without_job_indices(self._accepted(document))

    def _accepted(self, status: Status) -> Status:
        if status["demo"] and not self._accepts_demo:
            raise BadSetting("the answer is about simulated GPUs; see the setting accept-demo")
        return status

    def _without_job_indices(self, status: Status) -> Status:
        """Inside a job's cgroup NVML counts from 0, so a drain reason had better name a GPU by its address."""
        for gpu in status["gpus"] if self.is_inside_job else ():
            gpu["gpu"] = None
        return status

    def _with_daemons_conditions(self, status: Status) -> Status:
        """A daemon that uses another state folder knows faults that a probe of our own doesn't."""
        if self._from_daemon:
            status["conditions"] += self._from_daemon["conditions"]
            known = {gpu["pci_bus_id"]: gpu["conditions"] for gpu in self._from_daemon["gpus"]}
            for gpu in status["gpus"]:
                gpu["conditions"] += [
                    condition for condition in known.get(gpu["pci_bus_id"], ()) if condition["effect"] != "busy"
                ]
        return status
