"""Conditions that come from how a GPU is set up and who is using it."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_health.common.text import counted, describe_process, listed, size
from gpu_health.model.facts import Gpu, Identity, Machine, Poll, Process, Usage
from gpu_health.model.policy import Policy
from gpu_health.model.verdicts import Condition, Step, condition
from gpu_health.verdict import fixes, memory, probe_safety

UNACCOUNTED_AFTER = 60.0
_AS_EXPECTED = Step("Nothing: that is the mode that expect.compute-mode asks for")
_SMI_MODES = {"default": "DEFAULT", "exclusive_process": "EXCLUSIVE_PROCESS", "prohibited": "PROHIBITED"}


def _on_off(enabled: bool | None) -> str:
    return "on" if enabled else "off"


def _set_mode(text: str, gpu: Identity, mode: str) -> Step:
    return fixes.smi(text, gpu, f"-c {_SMI_MODES[mode]}", needs_root=True)


def _set_mig(text: str, gpu: Identity, enabled: bool) -> Step:
    step = fixes.paused(fixes.smi(text, gpu, f"-mig {int(enabled)}"))
    return step._replace(operator_task="mig_on" if enabled else "mig_off")


def _largest_first(usage: Usage) -> list[Process]:
    return sorted(usage.processes or (), key=lambda process: -(process.memory or 0))


def _holders(usage: Usage) -> str:
    if usage.processes:
        return listed(describe_process(vars(process.owner), process.known_pid) for process in _largest_first(usage))
    if usage.sibling_in_use:
        return "a job on another compute instance of its GPU instance"
    if usage.drives_desktop and not usage.unexplained:
        return "the desktop"
    return f"a process that can't be seen from here ({size(usage.unexplained or 0)} in use)"


def _find_holders(text: str, gpu: Identity) -> Step:
    device = f"/dev/nvidia{'*' if gpu.minor is None else gpu.minor}"
    return Step(text, f"fuser -v {device}", needs_root=True, needs_shell=gpu.minor is None)


def _free_it(gpu: Identity, usage: Usage) -> Step:
    known = [str(process.pid) for process in _largest_first(usage) if process.is_identified]
    if not known:
        return _find_holders("Use another GPU, or find the holder on the host", gpu)
    pids = ",".join(known[:4])
    return Step(
        "Use another GPU, or wait. To see whether the holder is stuck", f"ps -o pid,user,etime,stat,comm -p {pids}"
    )


def configuration(gpu: Gpu, poll: Poll, machine: Machine, policy: Policy) -> Iterator[Condition]:
    """Each fix leads to the modes that `expect.*` asks for, so that none undoes another."""
    identity, mode = gpu.identity, poll.usage.mode
    if mode == "exclusive_process":
        yield _exclusive(identity, poll.usage, policy)
    if mode == "prohibited":
        yield prohibited(identity, policy)
    is_pending = poll.mig_pending is not None and poll.mig != poll.mig_pending
    wants_mig = {"enabled": True, "disabled": False, None: bool(poll.mig_pending if is_pending else poll.mig)}[
        policy.expect_mig
    ]
    change_mig = _change_mig(identity, poll, wants_mig, machine)
    if poll.mig and (blindness := _blindness(gpu, poll, machine)):
        yield condition("no_permission", f"{blindness}. That says nothing against the GPU.", fixes.SHOW_INSTANCES)
    elif poll.mig and not poll.instances:
        yield _no_instances(identity, change_mig, policy)
    if is_pending:
        message = f"MIG is {_on_off(poll.mig)}, and will be {_on_off(poll.mig_pending)} after the next reset."
        yield condition("mig_change_pending", message, *change_mig)
    messages, steps = [], []
    if policy.expect_compute_mode and mode and mode != policy.expect_compute_mode:
        messages.append(f"Compute mode is {mode}, but {policy.expect_compute_mode} is expected.")
        steps.append(_expected_mode(identity, policy.expect_compute_mode))
    if policy.expect_mig and bool(poll.mig) != wants_mig:
        messages.append(f"MIG is {_on_off(poll.mig)}, but is expected to be {_on_off(wants_mig)}.")
        steps += change_mig
    if messages:
        yield condition("config_mismatch", " ".join(messages), *steps)


def _blindness(gpu: Gpu, poll: Poll, machine: Machine) -> str:
    """NVML leaves out the MIG instances that we may not open, and gives no error. So an empty list proves little."""
    if gpu.hidden_instances:
        instances = counted(len(poll.instances) + gpu.hidden_instances, "MIG instance")
        return f"The GPU has {instances}, but the exporter has the privilege to see {len(poll.instances) or 'none'}"
    # The whole GPU's memory is shown only to those who may monitor MIG.
    lacks_privilege = machine.masks_mig or poll.usage.memory is None
    if gpu.hidden_instances is None and not poll.instances and lacks_privilege:
        return "MIG is on, and the exporter has too little privilege to see whether the GPU has instances"
    return ""


def _expected_mode(gpu: Identity, mode: str) -> Step:
    return _set_mode("Set the expected compute mode", gpu, mode)


def _exclusive(gpu: Identity, usage: Usage, policy: Policy) -> Condition:
    message = "Compute mode is exclusive-process: while one process has the GPU, a second gets 'busy or unavailable'."
    step = _set_mode("Nothing, if that is intended. To let processes share it", gpu, "default")
    if policy.expect_compute_mode == "exclusive_process":
        step = _AS_EXPECTED
    elif policy.expect_compute_mode:
        step = _expected_mode(gpu, policy.expect_compute_mode)
    elif any(process.mps_server for process in usage.processes or ()):
        step = Step("Nothing: an MPS server runs on it, through which processes share it")
    return condition("exclusive_mode", message, step)


def prohibited(gpu: Identity, policy: Policy) -> Condition:
    step = _set_mode("Unless that is intended", gpu, "default")
    if expected := policy.expect_compute_mode:
        step = _AS_EXPECTED if expected == "prohibited" else _expected_mode(gpu, expected)
    return condition("compute_prohibited", "Compute mode is prohibited, so no process may use the GPU.", step)


def _change_mig(gpu: Identity, poll: Poll, wanted: bool, machine: Machine) -> tuple[Step, ...]:
    """Empty if MIG is as wanted, and will stay so."""
    if wanted and poll.mig is None:
        return (fixes.DROP_EXPECT_MIG,)
    if wanted != bool(poll.mig if poll.mig_pending is None else poll.mig_pending):
        withdraws = wanted == poll.mig
        text = "Withdraw the change, which is not expected" if withdraws else f"Turn MIG {_on_off(wanted)}"
        return (_set_mig(text, gpu, wanted),)
    if wanted == bool(poll.mig):
        return ()
    if machine.guest:  # a hypervisor doesn't let its guest reset a GPU
        return (fixes.REBOOT,)
    return _find_holders("Stop what holds the GPU, such as nvidia-persistenced", gpu), fixes.reset(gpu)


def _no_instances(gpu: Identity, change_mig: tuple[Step, ...], policy: Policy) -> Condition:
    create = Step(
        "Create one that spans the GPU",
        f"nvidia-smi mig -i {fixes.name(gpu)} -cgi 0 -C",
        "gpu",
        needs_root=True,
        operator_task="mig_create",
    )
    steps = (create._replace(choice="Either"), _set_mig("Turn MIG off", gpu, False)._replace(choice="Or"))
    if policy.expect_mig == "enabled":
        change_mig += (create.with_text("Create the site's instances, or one that spans the GPU"),)
    message = "MIG is on, but there is no compute instance, so CUDA has nothing to run on."
    return condition("mig_no_instances", message, *(change_mig or steps))


def occupancy(gpu: Identity, usage: Usage, sees_host: bool, now: float) -> Iterator[Condition]:
    """For a whole GPU, or one MIG instance."""
    if probe_safety.is_held(usage):
        message = f"Held in exclusive-process mode by {_holders(usage)}."
        yield condition("exclusive_held", message, _free_it(gpu, usage))
    if usage.memory and probe_safety.is_full(usage):
        message = (
            f"Only {size(usage.memory.free)} of {size(usage.memory.total)} is free, too little for a new "
            f"context. In use by {_holders(usage)}."
        )
        flush = (fixes.FLUSH_PAGE_CACHE,) if memory.os_manages_memory(gpu.name) else ()
        yield condition("memory_full", message, _free_it(gpu, usage), *flush)
    if sees_host and usage.unexplained_since is not None and now - usage.unexplained_since >= UNACCOUNTED_AFTER:
        yield condition(
            "memory_unaccounted",
            f"{size(usage.unexplained or 0)} is in use that no listed process explains.",
            _find_holders("A dead job's children, such as data loaders, may keep the device open. List them", gpu),
            since=usage.unexplained_since,
        )
