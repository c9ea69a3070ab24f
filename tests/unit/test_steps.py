"""A step's fields, and not its words, decide how it is rendered and who can follow it."""

import pytest

from gpu_health.doctor.diagnosis import PossibleCause
from gpu_health.model.facts import Machine, Pod
from gpu_health.model.policy import Policy
from gpu_health.model.verdicts import Step, condition
from gpu_health.verdict import machine_fixes
from gpu_health.verdict.cuda_causes import CUDA_CAUSES

REPAIR = Step("Repair it", "tool -x", "gpu", needs_root=True, needs_pause=True, then_clear=True, gpus="0")
PAUSE, RESUME, CLEAR = "pause --state.dir=/s", "resume --state.dir=/s", "clear --state.dir=/s --gpus 0"
IN_POD = "kubectl exec p -- gpu-health-exporter"


def adapted(step, machine):
    return machine_fixes.adapt(condition("memory_full", "", step), machine, Policy(state_flag=" --state.dir=/s"))


@pytest.mark.parametrize(
    ("machine", "commands"),
    [
        (Machine(own_command="/opt/x"), [f"sudo /opt/x {PAUSE} -- tool -x && sudo /opt/x {CLEAR}"]),
        (Machine(own_command=""), ["sudo tool -x"]),
        (
            Machine(own_image=True),
            [
                f"gpu-health-exporter {PAUSE} --for 10m",
                "sudo tool -x",
                f"gpu-health-exporter {RESUME} && gpu-health-exporter {CLEAR}",
            ],
        ),
        (Machine(pod=Pod("p", privileged=True)), [f"{IN_POD} {PAUSE} -- tool -x && {IN_POD} {CLEAR}"]),
    ],
)
def test_a_step_is_rendered_for_its_machine(machine, commands):
    assert [step.command for step in adapted(REPAIR, machine).steps] == commands


@pytest.mark.parametrize("machine", [Machine(), Machine(own_image=True)])
def test_doctor_asks_for_an_admin_only_if_a_step_needs_root(machine):
    assert PossibleCause(adapted(REPAIR, machine)).needs_admin
    assert not PossibleCause(adapted(Step("Look", "grep 'sudo ' log"), machine)).needs_admin


def test_in_a_container_a_step_with_sudo_inside_its_command_is_for_the_host():
    (keep_option,) = [step for row in CUDA_CAUSES for step in row.steps if "| tee " in step.run]
    (step,) = adapted(keep_option, Machine(own_image=True)).steps
    assert step.text.endswith(", on the host")
    assert step.command == keep_option.run.replace("| tee ", "| sudo tee ")
