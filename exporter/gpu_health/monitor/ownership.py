"""Finds out which job or pod has a GPU, from procfs, the kubelet and the job-mapping folder."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gpu_health.common.files import read_text
from gpu_health.config.settings import Settings
from gpu_health.model.facts import WHOLE_GPU, Identity, MigInstance, Owner, Poll, Process
from gpu_health.sources.allocations import AllocationSource, read_job_mapping, read_pods
from gpu_health.sources.host import parse_cgroup
from gpu_health.sources.machine import read_pod
from gpu_health.sources.nvml_messages import RawInstance
from gpu_health.sources.owners import Owners

_POLLS_AN_OWNER_IS_KEPT = 6


class Ownership:
    """Names the owners of processes, and the owners to which each GPU is allocated."""

    def __init__(self, settings: Settings, on_change: Callable[[], None]) -> None:
        interval = settings.poll_interval
        self._procfs = settings.path_procfs
        max_age = _POLLS_AN_OWNER_IS_KEPT * interval
        self._owners = Owners(self._procfs, settings.path_sysfs, settings.owners_names, max_age)
        self._own_cgroup = parse_cgroup(read_text(f"{self._procfs}/self/cgroup"))
        readers = {}
        if settings.owners_job_mapping_dir:
            readers["job_mapping"] = partial(read_job_mapping, settings.owners_job_mapping_dir)
        if settings.owners_pod_resources:
            from gpu_health.sources.pod_resources import read_pod_resources

            readers["pod_resources"] = partial(
                read_pod_resources, settings.owners_pod_resources, read_pod(self._procfs)
            )
        if settings.owners_container_logs:
            readers["container_logs"] = partial(read_pods, settings.owners_container_logs)
        self.sources = {
            name: AllocationSource(read, interval, settings.poll_timeout, on_change) for name, read in readers.items()
        }
        self._pods = self.sources.get("container_logs")
        self._device_sources = [source for source in self.sources.values() if source is not self._pods]

    def describe(self, gpu: Identity, instance: RawInstance | None, pid: int, memory: int | None) -> Process:
        """Returns a process on a GPU, with its owner."""
        owner, mps_server, is_identified = self._owners(pid)
        if owner.pod_uid and self.sources:
            owner = _with_names(owner, self._pod(owner.pod_uid) or self._only_pod(gpu, instance))
        return Process(pid, memory, owner, mps_server, is_identified)

    def owner_of(self, pid: int) -> Owner | None:
        """Returns the job or pod of a process, or None if the process can't be read.

        The owner is empty if the process is in no job or pod. The exporter's own job or pod gives None, so that it is
        never reported as hit by an Xid.
        """
        if not (self._owners.pids.is_that_host_process(pid) and (cgroup := read_text(f"{self._procfs}/{pid}/cgroup"))):
            return None
        job, pod = parse_cgroup(cgroup)
        if not (job or pod):
            return Owner()
        return None if (job, pod) == self._own_cgroup else _with_names(Owner(job, pod), self._pod(pod))

    def allocations(self, gpu: Identity, poll: Poll | None) -> dict[str, tuple[Owner, ...]]:
        """Returns the jobs or pods to which each target of the GPU is allocated."""
        if not self._device_sources:
            return {}
        targets = {WHOLE_GPU: None} | {each.uuid: each for each in (poll.instances if poll else ())}
        return {target: given for target, instance in targets.items() if (given := self._allocated_to(gpu, instance))}

    def _pod(self, uid_or_name: str) -> Owner | None:
        return next(iter(self._pods.allocations.get(uid_or_name, ())), None) if self._pods else None

    def _only_pod(self, gpu: Identity, instance: RawInstance | None) -> Owner | None:
        """Returns the pod to which the device is allocated, if there is exactly one and its uid is unknown.

        A process's cgroup gives only a pod's uid, and an allocation may give only a pod's name. The two can't be
        matched then, so the processes on the device are assumed to belong to this pod.
        """
        pods = {replace(each, container="") for each in self._allocated_to(gpu, instance) if each.pod_name}
        return next((pod for pod in pods if not pod.pod_uid), None) if len(pods) == 1 else None

    def _allocated_to(self, gpu: Identity, mig: MigInstance | RawInstance | None) -> tuple[Owner, ...]:
        """Returns the jobs or pods to which the GPU or MIG instance is allocated."""
        # These are the device's names in, respectively, NVIDIA's device plugin, the job-mapping folder, GKE's device
        # plugin and NVIDIA's DRA driver.
        names = (gpu.uuid, str(gpu.index), f"nvidia{gpu.minor}", f"gpu-{gpu.minor}")
        if mig:
            number = mig.gpu_instance
            names = (mig.uuid, f"{names[1]}.{number}", f"{names[2]}/gi{number}", f"{names[3]}-mig-{mig.first_slice}")
        found = (each for source in self._device_sources for name in names for each in source.allocations.get(name, ()))
        return tuple(map(self._with_uid, dict.fromkeys(found)))

    def _with_uid(self, given: Owner) -> Owner:
        pod = self._pod(f"{given.pod_namespace}/{given.pod_name}")
        return replace(given, pod_uid=pod.pod_uid) if pod else given


def _with_names(owner: Owner, pod: Owner | None) -> Owner:
    return replace(owner, pod_namespace=pod.pod_namespace, pod_name=pod.pod_name) if pod else owner
