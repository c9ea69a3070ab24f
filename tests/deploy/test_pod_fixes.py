"""Every fix that a pod shows can be done with kubectl or the chart's values."""

import itertools
import re
import subprocess
from dataclasses import replace

import pytest
import yaml
from deploying import CHART, run

from gpu_health.model.facts import (
    MIB,
    Access,
    Driver,
    Facts,
    Fault,
    Gpu,
    Identity,
    Machine,
    Memory,
    Pause,
    PciDevice,
    Pod,
    Poll,
    ProbeFailure,
    ProbeRecord,
    Process,
    Trend,
    Trouble,
    Usage,
)
from gpu_health.model.kernel_causes import KERNEL_CAUSES
from gpu_health.model.policy import Policy
from gpu_health.model.qualification import Qualification, QualifyRun
from gpu_health.model.reasons import REASONS
from gpu_health.model.verdicts import condition
from gpu_health.verdict import cuda_causes, machine_fixes
from gpu_health.verdict.judge import judge
from gpu_health.verdict.link_rules import BEST_LANES
from programs import need

NOW, A = 5000.0, "0000:1a:00.0"
POD = Pod("exporter-x7k2p", "monitoring", "n1")
PODS = [POD, replace(POD, privileged=True), replace(POD, has_driver_pod=True), Pod("exporter-x7k2p")]
FULL = Memory(1000 * MIB, 999 * MIB, MIB, 0)
IDLE = Usage("default", None, (), 0)
SICK = {
    "gpu_row_remap_pending": 1, "gpu_row_remap_failed": 1, "gpu_memory_unrepairable": 1, "gpu_vgpu_licensed": 0,
    "gpu_ecc_errors_total:uncorrected": 1, "gpu_persistence_enabled": 0, "gpu_fabric_limited": 1, "gpu_fabric_ready": 0,
    "gpu_clock_event_active:hw_thermal": 1, "gpu_clock_event_active:power_brake": 1, "gpu_recovery_action": 1,
    "gpu_nvlinks:up": 1,
}  # fmt: skip


def gpu(usage=IDLE, mig=None, pending=None, readings=None, trend=None, **others):
    poll = Poll(NOW, usage, mig, mig if pending is None else pending, (), readings or {}, trend=trend or Trend())
    return Gpu(Identity(A, 0, "GPU-a", "NVIDIA H100", minor=0), poll, **{"pci": PciDevice(A, "nvidia")} | others)


def failing(code, phase):
    failure = ProbeFailure(phase, "CUDA_ERROR", code, "cuInit", "/usr/lib/libcuda.so.1")
    return gpu(probes={"": ProbeRecord(failure, 2, NOW - 9, NOW - 1, phase != "init")})


def obstructed(phase, error, code=0, **details):
    return gpu(probes={"": ProbeRecord(obstacle=ProbeFailure(phase, error, code, **details))})


def fault(kind, code=0):
    return (Fault(kind, code, NOW, NOW),)


def troubled_nodes():
    codes = {code for row in cuda_causes.CUDA_CAUSES for code in row.codes} | {1}
    gpus = [
        *(failing(code, phase) for code in codes for phase in ("init", "context")),
        *(gpu(readings={key: value}) for key, value in SICK.items()),
        *(gpu(mig=mig, pending=pending, hidden_instances=n) for mig in (0, 1) for pending in (0, 1) for n in (0, 2)),
        *(gpu(trouble=Trouble("error", "nvmlDeviceGetUUID", code)) for code in (4, 8, 15, 17, 999)),
        *(gpu(trouble=Trouble(kind)) for kind in ("hung", "unlisted", "crash", "bug")),
        *(gpu(faults=faults) for faults in (fault("xid", 95), fault("wrong_result"), fault("reboot_required"))),
        *(gpu(qualify_findings=(Qualification("GPU-a", A, outcome),)) for outcome in ("failed", "slow")),
        gpu(qualifying={"": QualifyRun(NOW)}, card_faults=(NOW,) * 3),
        gpu(Usage("prohibited")),
        gpu(Usage("exclusive_process", FULL, (Process(4242, MIB),), MIB, unexplained_since=0)),
        gpu(Usage("default", FULL, (), 999 * MIB)),
        gpu(readings={"gpu_clock_hertz:sm": 1, "gpu_clock_max_hertz:sm": 9}, trend=Trend(low_clock=99)),
        gpu(readings={"gpu_pcie_link_width": 4}, trend=Trend(lanes=4), best={BEST_LANES: 16}),
        obstructed("init", "no_library"),
        obstructed("init", "not_started"),
        obstructed("init", "CUDA_ERROR_STUB_LIBRARY", 34),
        obstructed("init", "CUDA_ERROR_UNKNOWN", 999, missing_file="/dev/nvidia-uvm"),
        obstructed("kernel", "CUDA_ERROR_JIT_COMPILER_NOT_FOUND", 221),
    ]
    for one, (has_nvswitch, files) in itertools.product(gpus, [(True, 1), (False, 2)]):
        yield Facts(
            (one,),
            Driver(count=1),
            1,
            has_nvswitch=has_nvswitch,
            access=Access(gpu_minors=frozenset(range(files or 0))),
            sees_host_processes=True,
        )
    for code, module, files in itertools.product((4, 8, 9, 12, 15, 18, 999), ("", "570.1"), (0, 1)):
        driver = Driver(Trouble("error", "nvmlInit", code), module_version=module, library_version="580.1")
        yield Facts(
            (Gpu(Identity(A), pci=PciDevice(A)),), driver, 1, access=Access(gpu_minors=frozenset(range(files or 0)))
        )
        yield Facts((), driver, 0, access=Access(gpu_minors=frozenset(range(files or 0))))
    yield Facts(faults=fault("lockup") + fault("sxid"), pause=Pause(False, None))
    yield Facts(driver=Driver(count=0), absent_cards=(Identity(A),), stuck_probes=(1, 2))


def in_pod(pod):
    return Machine(container=True, own_image=True, pod=pod)


@pytest.fixture(scope="module")
def conditions():
    expecting = Policy(expect_gpus=2, expect_nvlinks=18, expect_mig="enabled", expect_compute_mode="default")
    found = set()
    for facts, pod, policy in itertools.product(troubled_nodes(), PODS, (Policy(), expecting)):
        verdict = judge(replace(facts, machine=in_pod(pod)), policy, NOW)
        found.update(verdict.conditions, *(each.conditions for each in verdict.gpus))
    for row, pod in itertools.product(KERNEL_CAUSES.values(), PODS):
        if row.steps:
            found.add(machine_fixes.adapt(condition("gpu_lost", "", *row.steps), in_pod(pod), Policy()))
    return found


@pytest.fixture(scope="module")
def steps(conditions):
    return sorted({step for found in conditions for step in found.steps})


@pytest.fixture(scope="module")
def calls(steps, tmp_path_factory):
    """The arguments that kubectl gets when a shell runs each command. It is the only program that the shell has."""
    script = 'kubectl() { printf "%s\\t" "$@" >&3; echo >&3; [ "$1" != get ] || echo found; }\nexec 3>&1\nset -e\n'
    script += "\n".join(step.command for step in steps)
    folder = tmp_path_factory.mktemp("empty")
    done = subprocess.run(["/bin/sh"], input=script, env={"PATH": folder}, cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return {tuple(line.split("\t")[:-1]) for line in done.stdout.splitlines()}


def test_the_nodes_here_have_every_reason(conditions):
    assert {found.reason for found in conditions} == {name for name, row in REASONS.items() if row.scope != "doctor"}


def test_each_command_is_kubectl_alone(steps, calls):
    assert [step for step in steps if step.command and not step.command.startswith("kubectl ")] == []
    assert [step for step in steps if re.search(r"sudo|\{\w+\}", step.command)] == []
    assert {call[0] for call in calls} == {"exec", "debug", "get", "logs", "delete", "label", "drain", "uncordon", "cp"}


def test_a_pod_is_asked_only_for_what_it_has(calls):
    inside = {call[call.index("--") + 1 :] for call in calls if call[0] == "exec" and POD.name in call}
    programs = {(words[2] if words[0] == "sh" else words[0]).split()[0] for words in inside}
    assert programs <= {"gpu-health-exporter", "nvidia-smi", "ls", "ldconfig", "ulimit"}
    assert [call for call in calls if call[0] == "debug" and "gpu-health-exporter" in " ".join(call)] == []


def test_no_step_speaks_of_a_unit_docker_or_a_flag_of_the_daemon(steps):
    foreign = r"\bunit\b|[Dd]ocker|container|--privileged|--\w+\.\w|(?<!config\.)expect\.mig"
    assert [step.text for step in steps if re.search(foreign, step.text)] == []


def test_the_values_that_they_name_are_the_charts(steps):
    text = " ".join(step.text for step in steps)
    listed = re.findall(r"the chart's (\w+(?:(?:, | or )(?!so |and )\w+)*)", text)
    names = {name for each in listed for name in re.split(", | or ", each)} - {"values"}
    assert {"hostDriverPath", "env", "affinity"} <= names <= yaml.safe_load((CHART / "values.yaml").read_text()).keys()
    files = set(re.findall(r"-f (\S+\.yaml)", text))
    assert files == {str(path.relative_to(CHART)) for path in CHART.glob("platforms/*.yaml")}
    for setting in set(re.findall(r"--set ([\w.]+=\w+)", text)):
        key, value = setting.rpartition(".")[2].split("=")
        rendered = run(need("helm"), "template", "x", CHART, "--set=image.repository=example.org/x", f"--set={setting}")
        assert re.search(rf'{key}: "?{value}', rendered), setting


def commands(one, pod):
    (verdict,) = judge(Facts((one,), Driver(count=1), 1, machine=in_pod(pod)), Policy(), NOW).gpus
    return [step.command for found in verdict.conditions for step in found.steps]


def test_a_reset_runs_where_the_privilege_is():
    ours, reset = "kubectl exec -n monitoring exporter-x7k2p -- gpu-health-exporter", f"nvidia-smi -i {A} -r"
    unprivileged, privileged, with_driver_pod = (commands(gpu(faults=fault("xid", 95)), pod) for pod in PODS[:3])
    assert privileged == [f"{ours} pause -- {reset} && {ours} clear --gpus {A}"]
    assert unprivileged == [
        f"{ours} pause --for 10m",
        f"kubectl debug -n monitoring node/n1 -it --profile=sysadmin --image=busybox -- chroot /host {reset}",
        f"{ours} resume && {ours} clear --gpus {A}",
    ]
    assert re.fullmatch(rf"kubectl exec .*nodeName=n1 .*component=nvidia-driver .* -- {reset}", with_driver_pod[1])


def test_the_operators_way_comes_first():
    mig = commands(gpu(mig=True), PODS[1])
    assert mig[0].endswith("spec.nodeName=n1 -l app=nvidia-mig-manager")
    assert mig[2] == "kubectl label --overwrite node n1 nvidia.com/mig.config=all-disabled"
    unlicensed = commands(gpu(readings={"gpu_vgpu_licensed": 0}), PODS[2])
    assert [command.split()[1] for command in unlicensed] == ["logs", "delete"]
