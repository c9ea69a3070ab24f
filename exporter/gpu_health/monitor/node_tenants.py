"""Tracks the tenants of all GPUs of the node, from the polls and from the notices of the Slurm hooks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from gpu_health.model.facts import MAX_GPUS, NODE, KernelRecord, Owner, Process
from gpu_health.model.job_notices import JobNotice
from gpu_health.monitor.state_format import Saved
from gpu_health.monitor.tenants import NOBODY, Tenants, XidOwners

_PID_IS_FRESH = 60.0  # The pid in a kernel record that is older than this may now belong to another process.
_MAX_JOBS = 512  # the most jobs whose Prolog has begun and whose Epilog has not


class NodeTenants:
    """The tenants of each GPU.

    A job whose Prolog could not tell which GPUs are the job's is a tenant of the node, under the address NODE.
    """

    def __init__(self, saved: Saved, stale_after: float, owner_of: Callable[[int], Owner | None], now: float) -> None:
        self._stale_after, self._owner_of, self._started = stale_after, owner_of, now
        self.by_address: dict[str, Tenants] = {}
        self.running: dict[str, JobNotice] = {}  # the Prolog's notice for each job that has not ended
        self._job_ids: dict[str, str] = {}  # by SLUID, also for jobs that have just ended
        for gpu in saved.gpus:
            tenants = self.by_address[gpu.identity.address] = Tenants(gpu.tenants, stale_after, now)
            running = (each for each in gpu.tenants if any(owner_of(pid) not in (None, NOBODY) for pid in each.pids))
            tenants.resume((each.owner for each in running), saved.saved_at, now)

    def of(self, address: str) -> Tenants:
        if address not in self.by_address:
            self.by_address[address] = Tenants((), self._stale_after, self._started)
        return self.by_address[address]

    def polled(self, address: str, processes: Sequence[Process], allocations: Sequence[Owner], at: float) -> None:
        if self._job_ids:
            processes = [replace(process, owner=self._with_job_id(process.owner)) for process in processes]
        self.of(address).update(processes, allocations, at)

    def take(self, notice: JobNotice) -> None:
        """Takes in a notice of the Slurm hooks."""
        if notice.sluid:
            self._job_ids = dict([*self._job_ids.items(), (notice.sluid, notice.job)][-2 * _MAX_JOBS :])
        if notice.kind != "prolog":
            self._end(notice.job, notice.at)
            return
        # Slurm gives a whole GPU to one job at a time. So an earlier job there has ended, even if no Epilog said so.
        for earlier in list(self.running.values()):
            are_exact = notice.is_certain and earlier.is_certain and not notice.is_shared
            is_replaced = are_exact and not set(earlier.gpus).isdisjoint(notice.gpus)
            if (is_replaced and earlier.job != notice.job) or len(self.running) >= _MAX_JOBS:
                self._end(earlier.job, notice.at)
        self.running[notice.job] = notice
        for tenants in self.by_address.values():
            tenants.forget_earlier_run(Owner(notice.job), notice.at)
        for address in (notice.gpus[:MAX_GPUS] if notice.is_certain else ()) or [NODE]:
            self.of(address).hold(Owner(notice.job), notice.at)

    def _end(self, job_id: str, at: float) -> None:
        self.running.pop(job_id, None)
        for tenants in self.by_address.values():
            tenants.release(job_id, at)

    def _with_job_id(self, owner: Owner) -> Owner:
        """Returns the owner with its job's id in place of the SLUID, because users ask for a job by its id."""
        return replace(owner, slurm_job=job_id) if (job_id := self._job_ids.get(owner.slurm_job)) else owner

    def sluid_of(self, job_id: str) -> str:
        return next((sluid for sluid, job in reversed(self._job_ids.items()) if job == job_id), "")

    def unplaced(self, address: str, when: float) -> list[Owner]:
        """Returns the jobs that may have this GPU: the Prolog could not tell, and their processes have not shown it."""
        here, found = self.by_address.get(address), []
        for owner in self.by_address[NODE].present(when) if NODE in self.by_address else ():
            notice = self.running.get(owner.slurm_job)
            if not notice or (notice.gpus and address not in notice.gpus) or (here and owner in here.stays):
                continue
            # Another job on the GPU rules this job out, unless the two can share the GPU.
            is_taken = here and here.present(when) and not notice.is_shared
            if not is_taken and len(self.gpus_of(owner)) < max(1, notice.count):
                found.append(owner)
        return found

    def gpus_of(self, owner: Owner) -> list[str]:
        """Returns the addresses of the GPUs on which the tenant has been."""
        return [address for address, tenants in self.by_address.items() if address != NODE and owner in tenants.stays]

    def hit_by(self, record: KernelRecord, is_critical: bool, now: float) -> XidOwners:
        """Returns the jobs or pods that an Xid hit."""
        # An address that only the kernel log names gets no record of its own, because it may be garbage.
        tenants, culprit = self.by_address.get(record.address) or Tenants((), 0, now), None
        if record.pid and (culprit := tenants.owner_of(record.pid)) is None and now - record.at < _PID_IS_FRESH:
            culprit = self._owner_of(record.pid)  # The process may have started since the last poll.
        return tenants.hit_by(record.at, record.pid, culprit and self._with_job_id(culprit), hits_everyone=is_critical)
