"""Decides which GPUs and MIG instances were asked for, and which of them may be tested.

The test would starve any job on the same GPU, so only free GPUs are tested.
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

LARGEST_CONTEXT = 1024 * MIB  # the most memory that the test's CUDA context takes, with its kernels
_HOST_SHARE = 0.5  # the share of the host's spare memory to test, where the GPU uses the host's memory
_TESTED_SHARE = 0.92  # the share of the free memory to test, where several MIG instances share that memory
_MIN_SHARE_OF_CAP = 0.5  # with unified memory, the least share of the memory cap that must be tested
# The least share of the host's memory that must be tested, if the GPU has no memory of its own.
_MIN_SHARE_OF_HOST = 0.1
_KUBELETS = {"kubelet", "kubelite", "k3s-agent", "k3s-server"}
_USUAL_SOCKET = "/var/lib/kubelet/pod-resources/kubelet.sock"
_RETRY_INTERVAL = 0.05
_PROBE_ENDS_WITHIN = 10.0


def why_pods_are_unknown(programs: Collection[str], in_pod: bool) -> str:
    """Says why pods may have the GPUs, for a run that can't ask the kubelet. Returns "" if no pods run here."""
    if in_pod:
        return (
            "qualify runs in a pod, and other pods may have been given the GPUs that it sees. Add --reserved if the "
            "GPUs belong to this pod, or if the node is drained. In the exporter's pod, qualify can ask the kubelet if "
            "the chart has podResources.enabled=true"
        )
    if _KUBELETS.intersection(programs):
        return (
            f"a kubelet runs here, and may have given the GPUs to pods. Add --owners.pod-resources={_USUAL_SOCKET}, "
            "or --reserved if the node is drained"
        )
    return ""


async def learn_allocations(monitor: Monitor, settings: Settings) -> None:
    """Waits until each configured source has said which pods and jobs have the GPUs.

    Raises CannotTell if a source fails or does not answer in time.
    """
    sources = {"pod_resources": settings.owners_pod_resources, "job_mapping": settings.owners_job_mapping_dir}
    deadline = time.monotonic() + settings.poll_timeout
    for name in filter(sources.get, sources):
        while not (status := monitor.refresh().sources.get(name)) and time.monotonic() < deadline:
            await asyncio.sleep(_RETRY_INTERVAL)
        if not (status and status.up):
            why = status.detail if status else f"{name} did not answer"
            raise CannotTell(f"it is not known who has the GPUs: {why}")


async def between_probes(monitor: Monitor) -> Snapshot:
    """Waits until no probe is running, and returns a snapshot from that moment.

    The exporter's daemon may be probing a GPU right now. That probe must not be mistaken for a job, and the probe's
    memory must not be counted as memory that the idle GPU uses.
    """
    deadline = time.monotonic() + _PROBE_ENDS_WITHIN
    while True:
        snapshot = await monitor.publish()
        usages = (usage for gpu in snapshot.facts.gpus if gpu.poll for usage in gpu.poll.targets().values())
        if not any(usage.other_probe for usage in usages) or time.monotonic() > deadline:
            return snapshot
        await asyncio.sleep(4 * _RETRY_INTERVAL)


def names_in_mask(facts: Facts, variables: Mapping[str, str]) -> list[str]:
    """Returns the UUIDs in CUDA_VISIBLE_DEVICES. An empty list means every GPU.

    Some schedulers give a job its GPUs through this variable alone.
    """
    if "CUDA_VISIBLE_DEVICES" not in variables:
        return []
    mask = cuda_mask.read(variables["CUDA_VISIBLE_DEVICES"], facts)
    if cuda_mask.lists_all_in_order(mask, facts):
        return []
    if not mask.kept or not all(isinstance(entry, str) for entry in mask.kept):
        raise CannotTell("CUDA_VISIBLE_DEVICES hides some GPUs without using UUIDs. Name the GPUs to test with --gpus")
    return list(map(str, mask.kept))


def named_targets(facts: Facts, names: Sequence[str]) -> list[QualifyTarget]:
    """Returns the targets with these names. A GPU in MIG mode gives one target for each of its instances."""
    for name in names:
        if selection.is_instance(name):
            if not any(selection.targets(gpu, [name]) for gpu in facts.gpus):
                raise CannotTell(f"this node has no MIG instance {printable(name)!r}")
            continue
        try:
            selection.pick([gpu.identity for gpu in facts.gpus], [name])
        except LookupError as error:
            raise CannotTell(str(error)) from None
    targets = []
    for gpu in facts.gpus:
        chosen = selection.targets(gpu, names)
        parts = [*(gpu.poll.targets() if gpu.poll else ())] or [WHOLE_GPU]
        targets += [_new_target(gpu, part) for part in parts if chosen & {WHOLE_GPU, part}]
    return targets


def _new_target(gpu: Gpu, instance: str) -> QualifyTarget:
    return QualifyTarget(
        gpu.identity,
        instance,
        uncleared_results=tuple(each for each in gpu.qualify_findings if each.target == instance),
    )


def refuse_outside_job(targets: Sequence[QualifyTarget], own: Collection[str], job: str) -> list[QualifyTarget]:
    """Returns all the targets, and sets `refusal` on each target that Slurm has not given to the job."""
    refusal = Refusal("not_ours", f"Slurm has not given this GPU to job {job}.")
    return [target if target.uuid in own else replace(target, refusal=refusal) for target in targets]


def refuse_unless_free(
    targets: Sequence[QualifyTarget], snapshot: Snapshot, policy: Policy, own_job: str
) -> list[QualifyTarget]:
    """Returns all the targets, and sets `refusal` on each target that is not free."""

    def refusal_of(target: QualifyTarget) -> Refusal | None:
        for found in snapshot.verdict.gpus:
            gpu, conditions = found.gpu, (*snapshot.verdict.conditions, *found.conditions)
            if (gpu.identity.address, gpu.identity.uuid) == (target.gpu.address, target.gpu.uuid):
                return why_refuse(gpu, target.instance, snapshot.facts, policy, snapshot.at, conditions, own_job)
        return Refusal("unavailable", "NVML no longer lists this GPU.")

    return [replace(target, refusal=target.refusal or refusal_of(target)) for target in targets]


def why_refuse(
    gpu: Gpu,
    instance: str,
    facts: Facts,
    policy: Policy,
    now: float,
    conditions: Sequence[Condition],
    own_job: str = "",
) -> Refusal | None:
    """Says why a GPU or MIG instance must not be tested, or returns None if it is free.

    `conditions` are those of the node and of the GPU. An earlier fault does not prevent the test, because passing the
    test is how a fault is cleared.
    """
    if others := given_to_others(gpu, instance, own_job):
        return Refusal("allocated", f"The GPU is given to {others}.")
    if gpu.qualify_run(instance):
        return Refusal("in_use", "Another qualify is running on this GPU.")
    skip = probe_safety.why_no_context(gpu, instance, facts, replace(policy, probe_in_use=False), now, "reserved")
    usage = gpu.poll.targets().get(instance) if gpu.poll else None
    if not skip:
        unlicensed = (found for found in conditions if found.reason == "vgpu_unlicensed")
        return next((Refusal(found.reason, found.message) for found in unlicensed), None)
    if skip == "in_use" and usage:
        return Refusal("in_use", f"The GPU is in use by {_users(usage)}.")
    if blocking := [found for found in conditions if found.effect in ("unavailable", "unknown")]:
        return Refusal(blocking[0].reason, blocking[0].message)
    if usage and usage.unexplained is None:
        return Refusal("blind", "The driver doesn't show who uses this GPU's memory, so a job can't be ruled out.")
    return Refusal("unavailable", "The GPU accepts no new CUDA context now. Run `check` to see why.")


def given_to_others(gpu: Gpu, instance: str, own_job: str) -> str:
    """Lists the other pods and jobs that were given the instance or its whole GPU, even if they have not opened it."""
    given = dict.fromkeys(owner for key in (WHOLE_GPU, instance) for owner in gpu.allocations.get(key, ()))
    return listed(describe_owner(asdict(owner)) for owner in given if not (own_job and owner.slurm_job == own_job))


def _users(usage: Usage) -> str:
    if usage.processes:
        return describe_processes(usage.processes)
    if usage.unexplained:
        return f"a process that can't be seen, and that holds {size(usage.unexplained)}"
    return "a process on a MIG instance that shares its memory" if usage.sibling_in_use else "a desktop or a probe"


def describe_processes(processes: Iterable[Process]) -> str:
    return listed(describe_process(asdict(process.owner), process.known_pid) for process in processes)


def sharing_memory(poll: Poll, instance: str) -> list[str]:
    """Returns the instance, and the other compute instances that share the memory of its GPU instance."""
    number = next((mig.gpu_instance for mig in poll.instances if mig.uuid == instance), None)
    return [instance] if number is None else [mig.uuid for mig in poll.instances if mig.gpu_instance == number]


def memory_cap(usage: Usage, sharers: int, host_spare: int | None, device_count: int) -> int | None:
    """Returns the most bytes that one target may test, or None if there is no limit.

    `sharers` is the number of targets that test this same memory at once. `device_count` is the number of targets in
    the whole run. `host_spare` is the host's spare memory, and is given only if the GPU uses the host's memory.
    """
    caps = [] if host_spare is None else [host_spare * _HOST_SHARE / device_count]
    if sharers > 1 and usage.memory:
        caps.append(max(0, usage.memory.free - sharers * LARGEST_CONTEXT) * _TESTED_SHARE / sharers)
    return int(min(caps)) if caps else None


def least_of_unified_memory(usage: Usage, cap: int, host_total: int) -> int:
    """Returns the fewest bytes that must be tested on a GPU that uses the host's memory.

    CUDA may not count the page cache as free, and testing only the little memory that is left would prove nothing.
    """
    if usage.memory:
        return int(min(cap, usage.memory.total) * _MIN_SHARE_OF_CAP)
    return int(max(cap * _MIN_SHARE_OF_CAP, host_total * _MIN_SHARE_OF_HOST))
