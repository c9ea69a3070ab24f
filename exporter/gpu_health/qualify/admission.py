"""Decides which GPUs and MIG instances a run is about, and which of them it may take.

The test would starve any job beside it, so it takes only those that are free.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, replace

from gpu_health.common.errors import CannotTell
from gpu_health.common.text import describe_owner, describe_process, listed, printable, size
from gpu_health.config.settings import Settings
from gpu_health.model import selection
from gpu_health.model.facts import MIB, WHOLE_GPU, Facts, Gpu, Poll, Process, Usage
from gpu_health.model.policy import Policy
from gpu_health.model.snapshot import Snapshot
from gpu_health.model.verdicts import Condition
from gpu_health.monitor.monitor import Monitor
from gpu_health.qualify.model import QualifyTarget, Refusal
from gpu_health.verdict import cuda_mask, probe_safety

LARGEST_CONTEXT = 1024 * MIB  # of ours, with its kernels loaded
_HOST_SHARE = 0.5  # of the memory that it has to spare, where the GPU's is the host's too
_TESTED_SHARE = 0.92
_LEAST_OF_THE_CAP = 0.5
_LEAST_OF_THE_HOSTS = 0.1  # where the GPU has no memory but the host's
_KUBELETS = {"kubelet", "kubelite", "k3s-agent", "k3s-server"}
_USUAL_SOCKET = "/var/lib/kubelet/pod-resources/kubelet.sock"
_LOOK_AGAIN = 0.05
_PROBE_ENDS_WITHIN = 10.0


def why_pods_are_unknown(programs: Collection[str], in_pod: bool) -> str:
    """For a run that has no kubelet to ask. Empty if there are no pods here."""
    if in_pod:
        return (
            "this is a pod, and other pods may have been given the GPUs that it sees. Add --reserved if they are its "
            "own, or if the node is drained. The exporter's pod can ask the kubelet, with the chart's "
            "podResources.enabled=true"
        )
    if _KUBELETS.intersection(programs):
        return (
            f"a kubelet runs here, and may have given the GPUs to pods. Add --owners.pod-resources={_USUAL_SOCKET}, "
            "or --reserved if the node is drained"
        )
    return ""


async def learn_allocations(monitor: Monitor, settings: Settings) -> None:
    """Raises CannotTell if a source that is set doesn't say who has the GPUs."""
    sources = {"pod_resources": settings.owners_pod_resources, "job_mapping": settings.owners_job_mapping_dir}
    deadline = time.monotonic() + settings.poll_timeout
    for name in filter(sources.get, sources):
        while not (status := monitor.refresh().sources.get(name)) and time.monotonic() < deadline:
            await asyncio.sleep(_LOOK_AGAIN)
        if not (status and status.up):
            raise CannotTell(f"it is not known who has the GPUs: {status.detail if status else f'{name} is silent'}")


async def between_probes(monitor: Monitor) -> Snapshot:
    """The daemon's probe is no job, and must not be a part of what an idle GPU is measured to hold."""
    deadline = time.monotonic() + _PROBE_ENDS_WITHIN
    while True:
        snapshot = await monitor.publish()
        usages = (usage for gpu in snapshot.facts.gpus if gpu.poll for usage in gpu.poll.targets().values())
        if not any(usage.other_probe for usage in usages) or time.monotonic() > deadline:
            return snapshot
        await asyncio.sleep(4 * _LOOK_AGAIN)


def names_in_mask(facts: Facts, variables: Mapping[str, str]) -> list[str]:
    """Other schedulers give a job its GPUs by CUDA_VISIBLE_DEVICES alone. No names means every GPU."""
    if "CUDA_VISIBLE_DEVICES" not in variables:
        return []
    mask = cuda_mask.read(variables["CUDA_VISIBLE_DEVICES"], facts)
    if cuda_mask.numbers_them_all(mask, facts):
        return []
    if not mask.kept or not all(isinstance(entry, str) for entry in mask.kept):
        raise CannotTell("CUDA_VISIBLE_DEVICES hides some GPUs, and not by their UUIDs. Say with --gpus which to test")
    return list(map(str, mask.kept))


def named(facts: Facts, names: Sequence[str]) -> list[QualifyTarget]:
    """A GPU that MIG has split stands for its instances."""
    for name in names:
        if selection.is_instance(name):
            if not any(selection.targets(gpu, [name]) for gpu in facts.gpus):
                raise CannotTell(f"no MIG instance here is {printable(name)!r}")
            continue
        try:
            selection.pick([gpu.identity for gpu in facts.gpus], [name])
        except LookupError as error:
            raise CannotTell(str(error)) from None
    trials = []
    for gpu in facts.gpus:
        chosen = selection.targets(gpu, names)
        parts = [*(gpu.poll.targets() if gpu.poll else ())] or [WHOLE_GPU]
        trials += [_trial(gpu, part) for part in parts if chosen & {WHOLE_GPU, part}]
    return trials


def _trial(gpu: Gpu, target: str) -> QualifyTarget:
    return QualifyTarget(
        gpu.identity, target, standing=tuple(each for each in gpu.qualify_findings if each.target == target)
    )


def of_the_job(trials: Sequence[QualifyTarget], own: Collection[str], job: str) -> list[QualifyTarget]:
    refusal = Refusal("not_ours", f"Slurm has not given it to job {job}.")
    return [trial if trial.uuid in own else replace(trial, refusal=refusal) for trial in trials]


def vetted(trials: Sequence[QualifyTarget], snapshot: Snapshot, policy: Policy, own_job: str) -> list[QualifyTarget]:
    """With a refusal for each that is not free."""

    def refusal_of(trial: QualifyTarget) -> Refusal | None:
        for found in snapshot.verdict.gpus:
            gpu, conditions = found.gpu, (*snapshot.verdict.conditions, *found.conditions)
            if (gpu.identity.address, gpu.identity.uuid) == (trial.gpu.address, trial.gpu.uuid):
                return why_refuse(gpu, trial.instance, snapshot.facts, policy, snapshot.at, conditions, own_job)
        return Refusal("unavailable", "NVML no longer lists it.")

    return [replace(trial, refusal=trial.refusal or refusal_of(trial)) for trial in trials]


def why_refuse(
    gpu: Gpu, target: str, facts: Facts, policy: Policy, now: float, conditions: Sequence[Condition], own_job: str = ""
) -> Refusal | None:
    """`conditions` are the node's and the GPU's. A fault is no reason: a pass is what ends it."""
    if others := given_to_others(gpu, target, own_job):
        return Refusal("allocated", f"It is given to {others}.")
    if gpu.qualify_run(target):
        return Refusal("in_use", "Another qualify is running on it.")
    skip = probe_safety.why_no_context(gpu, target, facts, replace(policy, probe_in_use=False), now, "reserved")
    usage = gpu.poll.targets().get(target) if gpu.poll else None
    if not skip:
        unlicensed = (found for found in conditions if found.reason == "vgpu_unlicensed")
        return next((Refusal(found.reason, found.message) for found in unlicensed), None)
    if skip == "in_use" and usage:
        return Refusal("in_use", f"It is in use, by {_users(usage)}.")
    if grave := [found for found in conditions if found.effect in ("unavailable", "unknown")]:
        return Refusal(grave[0].reason, grave[0].message)
    if usage and usage.unexplained is None:
        return Refusal("blind", "The driver doesn't show who uses its memory, so a job can't be ruled out.")
    return Refusal("unavailable", "It takes no new context now; `check` says why.")


def given_to_others(gpu: Gpu, target: str, own_job: str) -> str:
    """The pods and jobs that have it, or its whole GPU, whether or not they have opened it."""
    given = dict.fromkeys(owner for key in (WHOLE_GPU, target) for owner in gpu.allocations.get(key, ()))
    return listed(describe_owner(asdict(owner)) for owner in given if not (own_job and owner.slurm_job == own_job))


def _users(usage: Usage) -> str:
    if usage.processes:
        return described(usage.processes)
    if usage.unexplained:
        return f"a process that can't be seen, and that holds {size(usage.unexplained)}"
    return "a process on an instance that shares its memory" if usage.sibling_in_use else "a desktop or a probe"


def described(processes: Iterable[Process]) -> str:
    return listed(describe_process(asdict(process.owner), process.known_pid) for process in processes)


def sharing_memory(poll: Poll, target: str) -> list[str]:
    """The target, and the other compute instances of its GPU instance."""
    number = next((mig.gpu_instance for mig in poll.instances if mig.uuid == target), None)
    return [target] if number is None else [mig.uuid for mig in poll.instances if mig.gpu_instance == number]


def memory_cap(usage: Usage, sharers: int, host_spare: int | None, subjects: int) -> int | None:
    """`sharers` test this same memory at once, and `subjects` the node's. `host_spare` is for unified memory only."""
    caps = [] if host_spare is None else [host_spare * _HOST_SHARE / subjects]
    if sharers > 1 and usage.memory:
        caps.append(max(0, usage.memory.free - sharers * LARGEST_CONTEXT) * _TESTED_SHARE / sharers)
    return int(min(caps)) if caps else None


def least_of_unified_memory(usage: Usage, cap: int, host_total: int) -> int:
    """CUDA may not count the page cache as free, and a pass on the little that is left would prove nothing."""
    if usage.memory:
        return int(min(cap, usage.memory.total) * _LEAST_OF_THE_CAP)
    return int(max(cap * _LEAST_OF_THE_CAP, host_total * _LEAST_OF_THE_HOSTS))
