"""Adapts a fix that was written for bare metal to the machine that it will be used on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gpu_health.model.facts import Machine
from gpu_health.model.policy import Policy
from gpu_health.model.verdicts import Condition, Step
from gpu_health.verdict import fixes, pod_fixes

_OURS = "sudo gpu-health-exporter "
_RESTART_WINDOWS = Step("Restart Windows, whose driver has the GPU")
_TELL_THE_HOST = Step("The hardware is the host's, so tell this virtual machine's provider or admin")
_REBOOT_IF_REFUSED = Step("If the hypervisor doesn't allow that, reboot this virtual machine")
_ON_WSL = {
    fixes.REBOOT: _RESTART_WINDOWS,
    fixes.POWER_CYCLE: Step("Shut Windows down and start it again; if that happens again, reseat or replace the card"),
    fixes.INSTALL_LIBRARIES: fixes.USE_WSL_LIBRARIES,
    fixes.READ_KERNEL_LOG: Step("Look for the cause in the Windows Event Viewer, under nvlddmkm"),
}
_IN_A_GUEST = {
    fixes.POWER_CYCLE: Step(
        "Drain this virtual machine, then stop and start it, since a reboot may not reset the GPU; "
        "if that happens again, have its provider or admin power-cycle the host or replace the card"
    ),
    fixes.SEND_BACK: Step(
        "Take the GPU out of service, and have this virtual machine's provider or admin replace it. Send them this",
        fixes.SEND_BACK.command,
    ),
}


def fit(found: Condition, machine: Machine, policy: Policy) -> Condition:
    steps = [fitted for step in found.steps for fitted in _for_the_hardware(step, machine)]
    if machine.pod:
        steps = pod_fixes.fit(steps, machine.pod, policy)
    elif machine.own_image:
        steps = [part for step in steps for part in _across_the_container(step, policy)]
    else:
        steps = [_as_root_finds_us(step, machine, policy) for step in steps]
    fitted_steps = tuple(dict.fromkeys(steps))
    return found if fitted_steps == found.steps else replace(found, steps=fitted_steps)


def _for_the_hardware(step: Step, machine: Machine) -> tuple[Step, ...]:
    if machine.wsl:
        return (_RESTART_WINDOWS if isinstance(step, fixes.Reset) else _ON_WSL.get(step, step),)
    if not machine.guest:
        return (step,)
    if isinstance(step, fixes.Reset):
        return (fixes.REBOOT,) if machine.vgpu else (step, _REBOOT_IF_REFUSED)
    return (_TELL_THE_HOST if isinstance(step, fixes.HandsOn) else _IN_A_GUEST.get(step, step),)


def _as_root_finds_us(step: Step, machine: Machine, policy: Policy) -> Step:
    command, pause = step.command, fixes.paused("", policy)
    if machine.own_command:
        command = command.replace(_OURS, f"sudo {machine.own_command} ")
    elif command.startswith(pause):
        command = "sudo " + command.removeprefix(pause).partition(f" && {_OURS}")[0]
    return step._replace(command=command)


def _across_the_container(step: Step, policy: Policy) -> Iterator[Step]:
    """Our commands exist only inside the container, which may not change the GPUs."""

    def inside(command: str) -> str:
        return command.replace(_OURS, _OURS.removeprefix("sudo "))

    text, command = step
    pause = fixes.paused("", policy)
    if command.startswith(pause):
        on_host, separator, afterwards = command.removeprefix(pause).partition(f" && {_OURS}")
        yield Step("In the exporter's container, pause it", inside(f"{fixes.exporter('pause', policy)} --for 10m"))
        yield Step(f"{text}, on the host", f"sudo {on_host}")
        resume = fixes.exporter("resume", policy) + separator + afterwards
        yield Step("If that worked, in the exporter's container", inside(resume))
    elif command != inside(command):
        yield Step(f"{text}, in the exporter's container", inside(command))
    else:
        yield Step(f"{text}, on the host", command) if command.startswith("sudo ") else step
