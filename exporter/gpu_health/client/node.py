"""Gets this node's status, probes and history: from the daemon while it answers, and else without it."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from gpu_health.children.launcher import Launcher
from gpu_health.client import remote
from gpu_health.client.control import ProbeAnswer, probe_now
from gpu_health.client.remote import Endpoint
from gpu_health.common.errors import CannotTell
from gpu_health.config.settings import Settings
from gpu_health.history.query import Query
from gpu_health.model import fitness
from gpu_health.model.facts import Claim
from gpu_health.model.history import HistoryDocument
from gpu_health.model.status import Status
from gpu_health.sources import host
from gpu_health.state.folder import StateFolder

_DAEMON_SHARE = 0.25  # of the time; the rest is for a check of our own
_WINDING_UP = 0.3  # for ending the children of such a check


class NodeClient:
    """Deadlines are on the monotonic clock. Each method may raise CannotTell."""

    def __init__(
        self, settings: Settings, endpoint: Endpoint | None, launcher: Launcher, warn: Callable[[str], None]
    ) -> None:
        self._settings, self._endpoint, self._launcher, self._warn = settings, endpoint, launcher, warn
        self.folder = StateFolder(settings.state_path)
        self._from_daemon: Status | None = None
        self._from_here: Status | None = None

    @property
    def is_inside_job(self) -> bool:
        return host.in_slurm_job(self._settings.path_procfs)

    @property
    def has_heard_daemon(self) -> bool:
        """Whether the last `look` was answered by the daemon."""
        return self._from_daemon is not None

    def look(self, deadline: float, probes: bool = False) -> Status:
        """Returns the daemon's status, or else that of our own check. A daemon that fails once is not asked again."""
        if self._endpoint:
            try:
                self._from_daemon = remote.fetch_status(self._endpoint, (deadline - time.monotonic()) * _DAEMON_SHARE)
                return self._from_daemon
            except CannotTell as error:
                self._warn(f"checking without the daemon: {error}")
                self._endpoint = self._from_daemon = None
        self._from_here = self._check(deadline, probes)
        return self._from_here

    def look_from_here(self, deadline: float) -> Status:
        """Returns what NVML shows to this very process."""
        return self._from_here or self._check(deadline, probes=False)

    def probe(self, names: Sequence[str], claim: Claim, deadline: float) -> ProbeAnswer:
        answer = probe_now(self._settings, self._launcher, names, claim, deadline)
        if not answer.is_from_daemon:
            self._drop_job_indices(answer.status)
            self._add_daemons_conditions(answer.status)
        return answer

    def history(self, query: Query, deadline: float) -> HistoryDocument:
        from gpu_health.client import history  # it loads SQLite, which a Prolog does not need

        if self._endpoint:
            return history.fetch(self._endpoint, query, deadline - time.monotonic())
        try:
            return history.read(self.folder, query)
        except PermissionError as error:
            raise CannotTell(f"the history: {error.strerror}") from None

    def _check(self, deadline: float, probes: bool) -> Status:
        from gpu_health.client.local import take_look  # slow to import, and not needed beside a daemon

        settings = self._settings if probes else self._settings.model_copy(update={"probe_interval": 0})
        status, _ = take_look(settings, self._launcher, [], deadline - _WINDING_UP)
        self._drop_job_indices(status)
        return status

    def _drop_job_indices(self, status: Status) -> None:
        """Has the GPUs named by their addresses if we run inside a job's cgroup, where NVML counts from 0."""
        for gpu in status["gpus"] if self.is_inside_job else ():
            gpu["gpu"] = None

    def _add_daemons_conditions(self, status: Status) -> None:
        """Adds the faults that the daemon knows. Our own probe misses them if the daemon uses another state folder."""
        if self._from_daemon:
            status["conditions"] += self._from_daemon["conditions"]
            status["fit"] = fitness.of_all([status["fit"], self._from_daemon["fit"]], are_complete=True)
            known = {gpu["pci_bus_id"]: gpu["conditions"] for gpu in self._from_daemon["gpus"]}
            for gpu in status["gpus"]:
                gpu["conditions"] += [
                    condition for condition in known.get(gpu["pci_bus_id"], ()) if condition["effect"] != "busy"
                ]
