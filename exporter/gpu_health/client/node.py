"""Gets this node's status, probe results and history from the daemon, or without the daemon if it does not answer."""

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
from gpu_health.state import socket_client
from gpu_health.state.folder import StateFolder

_DAEMON_SHARE = 0.25  # The daemon's share of the time. The rest is kept for a check without the daemon.
_LONGEST_WAIT_FOR_DAEMON = 10.0
_CLEANUP_TIME = 0.3  # seconds that are kept for stopping the child processes of a check without the daemon


class NodeClient:
    """A client for this node that works with or without the daemon.

    Deadlines are times on the monotonic clock. Each method may raise CannotTell.
    """

    def __init__(
        self, settings: Settings, endpoint: Endpoint | None, launcher: Launcher, warn: Callable[[str], None]
    ) -> None:
        self._settings, self._endpoint, self._launcher, self._warn = settings, endpoint, launcher, warn
        self.folder = StateFolder(settings.state_path)
        self._from_daemon: Status | None = None
        self._from_here: Status | None = None
        self._port_hides_owners = False

    @property
    def is_inside_job(self) -> bool:
        return host.in_slurm_job(self._settings.path_procfs)

    @property
    def daemon_has_answered(self) -> bool:
        """Says whether the daemon answered the last call of `get_status`."""
        return self._from_daemon is not None

    def get_status(self, deadline: float, probes: bool = False) -> Status:
        """Returns the daemon's status, or checks the node in this process if the daemon does not answer.

        A daemon that has failed once is not asked again. `probes` says whether a check in this process may probe the
        GPUs.
        """
        if self._endpoint:
            try:
                timeout = min((deadline - time.monotonic()) * _DAEMON_SHARE, _LONGEST_WAIT_FOR_DAEMON)
                self._from_daemon = status = remote.fetch_status(self._endpoint, timeout)
                # The daemon's socket serves the jobs and pids that its port hides.
                self._port_hides_owners = status.get("hides_owners", False)
                if self._port_hides_owners and (
                    answer := socket_client.ask_once(self.folder, {"do": "status"}, timeout)
                ):
                    self._from_daemon = answer["status"]
                return self._from_daemon
            except CannotTell as error:
                self._warn(f"checking without the daemon: {error}")
                self._endpoint = self._from_daemon = None
        self._from_here = self._check(deadline, probes)
        return self._from_here

    def get_local_status(self, deadline: float) -> Status:
        """Returns the status as this process sees it. Inside a job's cgroup, NVML may show only the job's GPUs."""
        return self._from_here or self._check(deadline, probes=False)

    def probe(self, names: Sequence[str], claim: Claim, deadline: float) -> ProbeAnswer:
        answer = probe_now(self._settings, self._launcher, names, claim, deadline)
        if not answer.is_from_daemon:
            self._drop_job_indices(answer.status)
            self._add_daemons_conditions(answer.status)
        return answer

    def history(self, query: Query, deadline: float) -> HistoryDocument:
        """Returns the answer to a query. Its list of events may be empty."""
        from gpu_health.client import history  # It loads SQLite, which a Prolog does not need.

        if self._endpoint and not self._port_hides_owners:
            return history.fetch(self._endpoint, query, deadline - time.monotonic())
        try:
            return history.read(self.folder, query).document
        except PermissionError as error:
            raise CannotTell(f"the history can't be read: {error.strerror}") from None

    def _check(self, deadline: float, probes: bool) -> Status:
        from gpu_health.client.local import (
            check_without_daemon,  # It is slow to import, and is not needed if the daemon answers.
        )

        settings = self._settings if probes else self._settings.model_copy(update={"probe_interval": 0})
        status, _ = check_without_daemon(settings, self._launcher, [], deadline - _CLEANUP_TIME)
        self._drop_job_indices(status)
        return status

    def _drop_job_indices(self, status: Status) -> None:
        """Removes the GPU indices from the status if this process runs inside a job's cgroup.

        NVML numbers the job's GPUs from 0 there, so the indices would mislead. A GPU without an index is named by its
        PCI address.
        """
        for gpu in status["gpus"] if self.is_inside_job else ():
            gpu["gpu"] = None

    def _add_daemons_conditions(self, status: Status) -> None:
        """Adds the conditions that the daemon reported to the status.

        If the daemon uses another state folder, a status that was made in this process lacks the daemon's faults.
        """
        if self._from_daemon:
            status["conditions"] += self._from_daemon["conditions"]
            status["fit"] = fitness.of_all([status["fit"], self._from_daemon["fit"]], are_complete=True)
            known = {gpu["pci_bus_id"]: gpu["conditions"] for gpu in self._from_daemon["gpus"]}
            for gpu in status["gpus"]:
                gpu["conditions"] += [
                    condition for condition in known.get(gpu["pci_bus_id"], ()) if condition["effect"] != "busy"
                ]
