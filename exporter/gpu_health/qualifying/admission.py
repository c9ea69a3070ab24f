"""Which GPUs and MIG instances a run is about, and which of them it may take."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from gpu_health import selection
from gpu_health.config.settings import Settings
from gpu_health.doctor import own_gpus
from gpu_health.doctor.findings import Environment
from gpu_health.errors import CannotTell
from gpu_health.model.facts import WHOLE_GPU, Facts, Gpu
from gpu_health.model.snapshot import Snapshot
from gpu_health.model.trials import Refusal, Trial
from gpu_health.monitor.monitor import Monitor
from gpu_health.text import printable
from gpu_health.verdict import qualify_guard
from gpu_health.verdict.policy import Policy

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
    mask = own_gpus.read_mask(facts, Environment(variables))
    if mask is None or own_gpus.numbers_them_all(mask, facts):
        return []
    if not mask.kept or not all(isinstance(entry, str) for entry in mask.kept):
        raise CannotTell("CUDA_VISIBLE_DEVICES hides some GPUs, and not by their UUIDs. Say with --gpus which to test")
    return list(map(str, mask.kept))


def named(facts: Facts, names: Sequence[str]) -> list[Trial]:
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


def _trial(gpu: Gpu, target: str) -> Trial:
    return Trial(gpu.identity, target, standing=tuple(each for each in gpu.qualify_findings if each.target == target))


def of_the_job(trials: Sequence[Trial], own: Collection[str], job: str) -> list[Trial]:
    refusal = Refusal("not_ours", f"Slurm has not given it to job {job}.")
    return [trial if trial.uuid in own else replace(trial, refusal=refusal) for trial in trials]


def vetted(trials: Sequence[Trial], snapshot: Snapshot, policy: Policy, own_job: str) -> list[Trial]:
    """With a refusal for each that is not free."""

    def why_refuse(trial: Trial) -> Refusal | None:
        for found in snapshot.verdict.gpus:
            gpu, conditions = found.gpu, (*snapshot.verdict.conditions, *found.conditions)
            if (gpu.identity.address, gpu.identity.uuid) == (trial.gpu.address, trial.gpu.uuid):
                return qualify_guard.why_refuse(
                    gpu, trial.instance, snapshot.facts, policy, snapshot.at, conditions, own_job
                )
        return Refusal("unavailable", "NVML no longer lists it.")

    return [replace(trial, refusal=trial.refusal or why_refuse(trial)) for trial in trials]
