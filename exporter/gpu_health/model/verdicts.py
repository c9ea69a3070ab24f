"""The types of a verdict: conditions, the steps of their fixes, and the states that follow from them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from gpu_health.common.text import PROGRAM
from gpu_health.model.facts import Excuse, Gpu, MigInstance, Poll
from gpu_health.model.reasons import REASONS, Action, Effect, Reason, ReasonName

State = Literal["unavailable", "unknown", "degraded", "busy", "ready"]
STATES: tuple[State, ...] = get_args(State)  # worst first


# Where a step's command must run. On bare metal these are all the same place, but in a container or pod they differ.
Place = Literal[
    "host",
    "driver",  # where the driver's own tools and files are
    "gpu",  # wherever nvidia-smi can reach the GPU
    "beside_exporter",  # in the exporter's own environment, because the command shows what the exporter sees
    "exporter",  # the command is one of the exporter's own subcommands
    "kubectl",  # on an admin's machine; the command has placeholders, which `pod_fixes` fills in
]
# What a step does to the hardware.
Repair = Literal["reset", "bus_reset", "reboot_if_it_repeats", "reboot", "power_cycle", "hands_on"]
# The tasks that are done differently on a node that NVIDIA's GPU Operator manages.
OperatorTask = Literal[
    "restart_driver", "read_driver_log", "read_fabric_log", "keep_module_option", "mig_off", "mig_on", "mig_create"
]


class Step(NamedTuple):
    """One step of a fix. Rules describe it with these fields, and `command` gives the line that a user pastes."""

    text: str  # the instruction, without a full stop at the end
    run: str = ""  # the bare command, without sudo and without a pause
    runs_on: Place = "host"
    needs_root: bool = False  # the command needs sudo, which goes in front unless `rendered` is set
    needs_pause: bool = False  # the command would fail while the exporter has the driver open
    needs_shell: bool = False  # the command has a pipe, a wildcard, && or a shell builtin
    then_clear: bool = False  # the faults of `gpus` are cleared once the command has worked
    gpus: str = ""  # the value of --gpus, for the exporter's subcommands
    repair: Repair | None = None
    operator_task: OperatorTask | None = None
    choice: Literal["Either", "Or"] | None = None  # the word in front of the text, if the step is an alternative
    rendered: str = ""  # the finished command line; set once the step is adapted, or if sudo goes inside the line

    @property
    def full_text(self) -> str:
        return self.text_after(self.choice) if self.choice else self.text

    def text_after(self, words: str) -> str:
        """Returns the text as the rest of a sentence that begins with the given words."""
        return f"{words} {self.text[0].lower()}{self.text[1:]}"

    @property
    def command(self) -> str:
        return self.render(f"sudo {PROGRAM}", "")

    def render(self, program: str, state_flag: str) -> str:
        """Returns the line for a shell in which `program` starts the exporter."""
        if self.rendered:
            return self.rendered
        if self.runs_on == "exporter":
            return exporter_line(program, self.run, state_flag, self.gpus)
        if self.needs_pause:
            pause = exporter_line(program, "pause", state_flag)
            return f"{pause} -- {self.run}{self.clear_suffix(program, state_flag)}"
        return f"sudo {self.run}" if self.needs_root else self.run

    def clear_suffix(self, program: str, state_flag: str) -> str:
        """Returns the end of the line that clears the faults, or nothing if the step clears none."""
        return f" && {exporter_line(program, 'clear', state_flag, self.gpus)}" if self.then_clear else ""

    def with_text(self, text: str) -> Step:
        """Returns a step with the same command and a different text."""
        return self._replace(text=text, choice=None)


def exporter_line(program: str, subcommand: str, state_flag: str, gpus: str = "") -> str:
    """Returns the command line for one of the exporter's own subcommands."""
    return f"{program} {subcommand}{state_flag}" + (f" --gpus {gpus}" if gpus else "")


def as_one_line(steps: tuple[Step, ...]) -> str:
    """Joins the steps into one line. Nothing follows the last command, so that the command is easy to copy."""
    *first, last = steps
    sentences = [f"{step.text} ({step.command})." if step.command else f"{step.text}." for step in first]
    return " ".join([*sentences, f"{last.text}: {last.command}" if last.command else f"{last.text}."])


@dataclass(frozen=True)
class Condition:
    """One finding about a node, a GPU or a MIG instance, with its fix."""

    reason: ReasonName
    effect: Effect
    action: Action
    message: str
    steps: tuple[Step, ...]
    since: float | None = None  # when the condition began; None until the monitor has filled it in
    site_action: Action | None = None  # from the setting `condition.action`

    @property
    def final_action(self) -> Action:
        """Returns the action that users see and that decides fitness: the site's action if one is set.

        The rules use `action` instead, because the steps of the fix were written for that action.
        """
        return self.site_action or self.action

    @property
    def traits(self) -> Reason:
        return REASONS[self.reason]

    @property
    def fix(self) -> str:
        return as_one_line(self.steps)

    @property
    def runbook(self) -> str:
        return f"docs/runbooks/{self.reason}.md"


@dataclass(frozen=True)
class InstanceVerdict:
    instance: MigInstance
    state: State
    available: bool | None
    conditions: tuple[Condition, ...]


@dataclass(frozen=True)
class GpuVerdict:
    gpu: Gpu
    state: State
    available: bool | None
    conditions: tuple[Condition, ...]
    poll: Poll | None  # None if there is no recent poll to trust
    instances: tuple[InstanceVerdict, ...] = ()
    excuse: Excuse | None = None  # why a failed probe of this GPU would raise no condition


@dataclass(frozen=True)
class Verdict:
    conditions: tuple[Condition, ...]
    gpus: tuple[GpuVerdict, ...]
    driver_up: bool | None
    devices: Mapping[str, int]  # how many GPUs the PCI bus, NVML and CUDA each show
    expects_gpus: bool = False  # a setting, the history or NVML's count says that the node should have GPUs


def condition(
    reason: ReasonName,
    message: str,
    step: Step,
    *more_steps: Step,
    action: Action | None = None,
    since: float | None = None,
) -> Condition:
    """Returns a condition with the effect of its reason. The action is the reason's too, unless one is given."""
    usual = REASONS[reason]
    return Condition(reason, usual.effect, action or usual.action, message, (step, *more_steps), since)
