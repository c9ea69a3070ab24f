"""Finds the conditions that come from a GPU's compute mode and MIG mode, and from the processes that use it."""

from __future__ import annotations

from collections.abc import Iterator

from gpu_health.common.text import counted, describe_process, listed, size
from gpu_health.model.facts import Gpu, Identity, Machine, Poll, Process, Usage
from gpu_health.model.policy import Policy
from gpu_health.model.verdicts import Condition, Step, condition
from gpu_health.verdict import fixes, memory, probe_safety

UNACCOUNTED_AFTER = 60.0
_AS_EXPECTED = Step("Nothing needs to be done, because expect.compute-mode asks for this mode")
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
    """Names who uses the device, as a part of a sentence."""
    if usage.processes:
        return listed(describe_process(vars(process.owner), process.known_pid) for process in _largest_first(usage))
    if usage.sibling_in_use:
        return "a job on another compute instance of the same GPU instance"
    if usage.drives_desktop and not usage.unexplained:
        return "the desktop"
    return f"a process that can't be seen from here ({size(usage.unexplained or 0)} in use)"


def _find_holders(text: str, gpu: Identity) -> Step:
    device = f"/dev/nvidia{'*' if gpu.minor is None else gpu.minor}"
    return Step(text, f"fuser -v {device}", needs_root=True, needs_shell=gpu.minor is None)


def _wait_or_find_holder(gpu: Identity, usage: Usage) -> Step:
    known = [str(process.pid) for process in _largest_first(usage) if process.is_identified]
    if not known:
        return _find_holders("Use another GPU, or find the process on the host", gpu)
    pids = ",".join(known[:4])
    return Step(
        "Use another GPU, or wait. To see whether the process is stuck", f"ps -o pid,user,etime,stat,comm -p {pids}"
    )


def configuration(gpu: Gpu, poll: Poll, machine: Machine, policy: Policy) -> Iterator[Condition]:
    """Yields the conditions of a GPU's compute mode and MIG mode.

    Each fix leads to the modes that `expect.*` asks for, so that no fix undoes another.
    """
    identity, mode = gpu.identity, poll.usage.mode
    if mode == "exclusive_process":
        yield _exclusive(identity, poll.usage, policy)
    if mode == "prohibited":
        yield prohibited(identity, policy)
    is_pending = None not in (poll.mig, poll.mig_pending) and poll.mig != poll.mig_pending
    wants_mig = {"enabled": True, "disabled": False, None: bool(poll.mig_pending if is_pending else poll.mig)}[
        policy.expect_mig
    ]
    change_mig = _change_mig(identity, poll, wants_mig, machine)
    if poll.mig and (why_hidden := _why_instances_are_hidden(gpu, poll, machine)):
        yield condition("no_permission", f"{why_hidden}. This is not a fault of the GPU.", fixes.SHOW_INSTANCES)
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


def _why_instances_are_hidden(gpu: Gpu, poll: Poll, machine: Machine) -> str:
    """Returns a sentence that says that the exporter can't see all MIG instances, or else an empty string.

    NVML gives no error for the instances that the exporter may not open, and just leaves them out. So an empty list
    does not prove that there are none.
    """
    if gpu.hidden_instances:
        instances = counted(len(poll.instances) + gpu.hidden_instances, "MIG instance")
        return f"The GPU has {instances}, but the exporter is allowed to see {len(poll.instances) or 'none'} of them"
    # NVML shows the whole GPU's memory only to a process that may monitor MIG.
    lacks_privilege = machine.masks_mig or poll.usage.memory is None
    if gpu.hidden_instances is None and not poll.instances and lacks_privilege:
        return "MIG is on, but the exporter has too little privilege to see whether the GPU has instances"
    return ""


def _expected_mode(gpu: Identity, mode: str) -> Step:
    return _set_mode("Set the expected compute mode", gpu, mode)


def _exclusive(gpu: Identity, usage: Usage, policy: Policy) -> Condition:
    message = "Compute mode is exclusive-process: while one process has the GPU, a second gets 'busy or unavailable'."
    step = _set_mode("If this mode is intended, do nothing. To let processes share the GPU", gpu, "default")
    if policy.expect_compute_mode == "exclusive_process":
        step = _AS_EXPECTED
    elif policy.expect_compute_mode:
        step = _expected_mode(gpu, policy.expect_compute_mode)
    elif any(process.mps_server for process in usage.processes or ()):
        step = Step("Nothing needs to be done, because processes share the GPU through an MPS server")
    return condition("exclusive_mode", message, step)


def prohibited(gpu: Identity, policy: Policy) -> Condition:
    step = _set_mode("Unless this mode is intended, set the default mode", gpu, "default")
    if expected := policy.expect_compute_mode:
        step = _AS_EXPECTED if expected == "prohibited" else _expected_mode(gpu, expected)
    return condition("compute_prohibited", "Compute mode is prohibited, so no process may use the GPU.", step)


def _change_mig(gpu: Identity, poll: Poll, wanted: bool, machine: Machine) -> tuple[Step, ...]:
    """Returns the steps that bring MIG to the wanted mode. There are none if MIG is in that mode and will stay so."""
    if wanted and poll.mig is None:
        return (fixes.DROP_EXPECT_MIG,)
    if wanted != bool(poll.mig if poll.mig_pending is None else poll.mig_pending):
        withdraws = wanted == poll.mig
        text = (
            "Cancel the pending change, because the settings expect the current mode"
            if withdraws
            else f"Turn MIG {_on_off(wanted)}"
        )
        return (_set_mig(text, gpu, wanted),)
    if wanted == bool(poll.mig):
        return ()
    if machine.guest:  # a hypervisor doesn't let its guest reset a GPU
        return (fixes.REBOOT,)
    return _find_holders("Stop every process that has the GPU open, such as nvidia-persistenced", gpu), fixes.reset(gpu)


def _no_instances(gpu: Identity, change_mig: tuple[Step, ...], policy: Policy) -> Condition:
    create = Step(
        "Create one instance that covers the whole GPU",
        f"nvidia-smi mig -i {fixes.name(gpu)} -cgi 0 -C",
        "gpu",
        needs_root=True,
        operator_task="mig_create",
    )
    steps = (create._replace(choice="Either"), _set_mig("Turn MIG off", gpu, False)._replace(choice="Or"))
    if policy.expect_mig == "enabled":
        change_mig += (create.with_text("Create your site's usual instances, or one that covers the whole GPU"),)
    message = "MIG is on, but there is no compute instance, so CUDA has nothing to run on."
    return condition("mig_no_instances", message, *(change_mig or steps))


def occupancy(gpu: Identity, usage: Usage, sees_host: bool, now: float) -> Iterator[Condition]:
    """Yields the conditions that come from the processes on a whole GPU, or on one MIG instance."""
    if probe_safety.is_held(usage):
        message = f"The GPU is in exclusive-process mode, and is held by {_holders(usage)}."
        yield condition("exclusive_held", message, _wait_or_find_holder(gpu, usage))
    if usage.memory and probe_safety.is_full(usage):
        message = (
            f"Only {size(usage.memory.free)} of {size(usage.memory.total)} is free, which is too little for a new "
            f"CUDA context. The memory is in use by {_holders(usage)}."
        )
        flush = (fixes.FLUSH_PAGE_CACHE,) if memory.os_manages_memory(gpu.name) else ()
        yield condition("memory_full", message, _wait_or_find_holder(gpu, usage), *flush)
    if sees_host and usage.unexplained_since is not None and now - usage.unexplained_since >= UNACCOUNTED_AFTER:
        yield condition(
            "memory_unaccounted",
            f"{size(usage.unexplained or 0)} of GPU memory is in use, but no listed process explains it.",
            _find_holders(
                "Child processes of a dead job, such as data loaders, may still have the GPU open. List them", gpu
            ),
            since=usage.unexplained_since,
        )
