"""Adapts a fix that was written for bare metal to the machine that it will be used on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gpu_health.common.text import PROGRAM
from gpu_health.model.facts import Machine
from gpu_health.model.policy import Policy
from gpu_health.model.verdicts import Condition, Step
from gpu_health.verdict import fixes, pod_fixes

_RESTART_WINDOWS = Step("Restart Windows, because the Windows driver controls the GPU")
_TELL_THE_HOST = Step("The hardware belongs to the host, so tell this virtual machine's provider or admin")
_REBOOT_IF_REFUSED = Step("If the hypervisor doesn't allow the reset, reboot this virtual machine")
_ON_WSL = {
    fixes.REBOOT: _RESTART_WINDOWS,
    fixes.POWER_CYCLE: Step(
        "Shut Windows down and start it again. If the fault comes back, reseat or replace the card"
    ),
    fixes.INSTALL_LIBRARIES: fixes.USE_WSL_LIBRARIES,
    fixes.READ_KERNEL_LOG: Step("Look for the cause in the Windows Event Viewer, under nvlddmkm"),
}
_IN_A_GUEST = {
    fixes.POWER_CYCLE: Step(
        "Drain this virtual machine, then stop and start it, because a reboot may not reset the GPU. If the "
        "fault comes back, ask your provider or admin to power-cycle the host or replace the card"
    ),
    fixes.SEND_BACK: fixes.SEND_BACK.with_text(
        "Take the GPU out of service, and ask this virtual machine's provider or admin to replace it. Send them "
        "a bug report"
    ),
}


def adapt(found: Condition, machine: Machine, policy: Policy) -> Condition:
    """Returns the condition with steps that suit the machine, and with their commands rendered."""
    steps = [new for step in found.steps for new in _for_the_hardware(step, machine)]
    if machine.pod:
        steps = pod_fixes.adapt(steps, machine.pod, policy)
    elif machine.own_image:
        steps = [new for step in steps for new in _for_the_container(step, policy)]
    else:
        steps = [_for_the_host(step, machine, policy) for step in steps]
    return replace(found, steps=tuple(dict.fromkeys(steps)))


def _for_the_hardware(step: Step, machine: Machine) -> tuple[Step, ...]:
    """Replaces a step that can't be done under WSL2 or in a virtual machine."""
    is_reset = step.repair in ("reset", "bus_reset")
    if machine.wsl:
        return (_RESTART_WINDOWS if is_reset else _ON_WSL.get(step, step),)
    if not machine.guest:
        return (step,)
    if is_reset:
        return (fixes.REBOOT,) if machine.vgpu else (step, _REBOOT_IF_REFUSED)
    return (_TELL_THE_HOST if step.repair == "hands_on" else _IN_A_GUEST.get(step, step),)


def _for_the_host(step: Step, machine: Machine, policy: Policy) -> Step:
    if not machine.own_command:  # then there is no daemon to pause
        step = step._replace(needs_pause=False)
    line = step.render(f"sudo {machine.own_command or PROGRAM}", policy.state_flag)
    return Step(step.full_text, rendered=line, needs_root=step.needs_root, repair=step.repair)


def _for_the_container(step: Step, policy: Policy) -> Iterator[Step]:
    """Yields the steps for the exporter's own image. The exporter is in the container, but root is on the host."""
    text = step.full_text
    if step.needs_pause:
        pause, resume = fixes.pause_and_resume(step, PROGRAM, policy.state_flag)
        yield Step("In the exporter's container, pause the exporter", rendered=pause)
        yield from _for_the_container(step._replace(needs_pause=False), policy)
        yield Step("If that worked, end the pause in the exporter's container", rendered=resume)
    elif step.runs_on == "exporter":
        yield Step(f"{text}, in the exporter's container", rendered=step.render(PROGRAM, policy.state_flag))
    else:
        text += ", on the host" * step.needs_root
        yield Step(text, rendered=step.command, needs_root=step.needs_root, repair=step.repair)
