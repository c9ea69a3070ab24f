"""What a pod lacks is never held against its node, and what the node lacks is still found."""

import os
from dataclasses import replace

import pytest

from gpu_health.model.facts import Access, Driver, Facts, Identity, Machine, Pod, ProbeFailure, Trouble
from gpu_health.model.policy import Policy
from gpu_health.sources import device_access
from gpu_health.sources.machine import read_pod
from gpu_health.verdict.judge import judge
from gpu_health.verdict.probe_safety import is_obstacle
from states import State, address, usage

POD = Machine(container=True, own_image=True, pod=Pod("exporter-x7k2p", "monitoring", "n1"))


def in_a_pod(gpus=2, files=2, **pod):
    state = State(gpus)
    state.see(machine=replace(POD, pod=replace(POD.pod, **pod)), access=Access(gpu_minors=frozenset(range(files))))
    return state


def without_nvml(code, module="580.65.06", library="", gpus=2, files=0, bound=True, **pod):
    state = in_a_pod(gpus, files, **pod)
    for slot in range(gpus):
        state.card(slot, driver="nvidia" if module and bound else "")
    driver = Driver(Trouble("error", "nvmlInit", code), module_version=module, library_version=library)
    state.see(driver=driver, identities={})
    return state.judge()


@pytest.mark.parametrize(
    ("trouble", "fix"),
    [
        ({"code": 12}, "runtimeClassName"),  # no runtime class, Bottlerocket, or GKE without its folder
        ({"code": 9}, "privileged=true"),  # GKE's folder, and no devices
        ({"code": 4}, "privileged=true"),
        ({"code": 17}, "privileged=true"),
        ({"code": 999}, "kubectl delete pod"),  # it has lost them
        ({"code": 18, "library": "570.86.15"}, "kubectl delete pod"),
        ({"code": 18, "library": "580.9.01"}, "kubectl delete pod"),
        ({"code": 18, "library": "590.1", "first_driver": "590.1"}, "kubectl delete pod"),  # rolled back under it
        ({"code": 18}, "hostDriverPath"),
        ({"code": 12, "module": "", "gpus": 0}, "nodeSelector"),
    ],
)
def test_a_pod_without_nvml_says_that_its_install_is_wrong(trouble, fix):
    verdict = without_nvml(**trouble)
    (found,) = verdict.conditions
    assert (found.reason, found.effect) == ("misinstalled", "unknown")
    assert fix in found.fix
    assert [gpu.state for gpu in verdict.gpus] == ["unknown"] * trouble.get("gpus", 2)


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ({"code": 12, "module": ""}, "driver_not_loaded"),
        ({"code": 9, "module": ""}, "driver_not_loaded"),
        ({"code": 18, "library": "580.105.08"}, "driver_mismatch"),
        ({"code": 18, "library": "570.86.15", "first_driver": "580.65.06"}, "driver_mismatch"),  # a downgrade
        ({"code": 18, "first_driver": "580.65.06"}, "driver_mismatch"),
        ({"code": 9, "bound": False}, "driver_not_loaded"),  # the module took no GPU
        ({"code": 9, "files": 2}, "driver_not_loaded"),  # the pod may open every device
    ],
)
def test_a_pod_still_finds_the_nodes_driver_broken(trouble, reason):
    verdict = without_nvml(**trouble)
    assert [found.reason for found in verdict.conditions] == [reason]
    assert [gpu.state for gpu in verdict.gpus] == ["unavailable"] * 2


@pytest.mark.parametrize(
    ("files", "lines", "second"),
    [
        (1, [], "unknown misinstalled"),
        (2, [], "unavailable gpu_lost"),
        (1, [f"NVRM: GPU {address(1)}: RmInitAdapter failed! (0x25:0x40:1457)"], "unavailable gpu_lost"),
        (1, [f"NVRM: Xid (PCI:{address(1)[:-2]}): 79, GPU has fallen off the bus."], "unavailable gpu_lost"),
    ],
)
def test_a_gpu_that_the_pod_was_not_given_is_not_lost(files, lines, second):
    state = in_a_pod(files=files)
    state.list_gpus(0)
    state.log(*lines)
    state.wait(5)
    assert state.verdicts() == ["ready", second]


def test_a_gpu_that_a_claim_left_out_has_a_fix_though_the_pod_is_privileged():
    state = in_a_pod(files=1, privileged=True)
    state.list_gpus(0)
    state.wait(5)
    (found,) = state.judge().gpus[1].conditions
    assert (found.reason, "--set" in found.fix) == ("misinstalled", False)
    assert "resourceClaims" in found.fix
    assert "kubectl delete pod -n monitoring exporter-x7k2p" in [step.command for step in found.steps]


@pytest.mark.parametrize("listed", [(0,), ()])
def test_a_gpu_that_a_pod_asked_for_and_did_not_get_is_lost(listed):
    """It never started, so the runtime left it out. Only a privileged pod has the kernel log's word for that."""
    state = in_a_pod(files=len(listed), asks_for_every_gpu=True)
    state.list_gpus(*listed)
    state.wait(5)
    assert state.verdicts()[1] == "unavailable gpu_lost"


@pytest.mark.parametrize(("expected", "absent"), [(1, ()), (None, (Identity(address(0)),))])
def test_a_node_that_lost_its_only_gpu_is_not_the_wrong_node(expected, absent):
    driver = Driver(Trouble("error", "nvmlInit", 9))
    verdict = judge(Facts((), driver, 0, machine=POD, absent_cards=absent), Policy(expect_gpus=expected), 0)
    assert {found.reason for found in verdict.conditions} == {"driver_not_loaded", "gpu_missing"}


def test_a_privileged_pod_is_not_told_to_become_one():
    state = in_a_pod(privileged=True)
    for slot in (0, 1):
        state.probe(slot, ProbeFailure("init", "CUDA_ERROR", 304, "cuInit"), times=2)
    (found,) = state.judge().conditions
    assert (found.reason, "--set" in found.fix) == ("misinstalled", False)


def test_a_pod_that_was_given_the_libraries_and_no_gpu():
    state = in_a_pod(files=0)
    state.list_gpus()
    state.wait(5)
    assert state.verdicts() == ["unknown misinstalled"] * 2


@pytest.mark.parametrize(("code", "state_of_gpus"), [(304, "unknown"), (803, "unknown"), (999, "unavailable")])
@pytest.mark.parametrize("failing", [(0,), (0, 1)])
def test_cuinit_errors_that_only_the_pod_gets(code, state_of_gpus, failing):
    state = in_a_pod()
    for slot in failing:
        state.probe(slot, ProbeFailure("init", "CUDA_ERROR", code, "cuInit"), times=2)
    if len(failing) == 1:
        state.probe(1)
    assert state.judge().gpus[0].state == state_of_gpus


def test_a_device_file_that_we_may_no_longer_open_is_no_fault_of_the_gpu(tmp_path, monkeypatch):
    for name in ("nvidiactl", "nvidia0", "nvidia1", "nvidia-uvm"):
        (tmp_path / name).touch()
    monkeypatch.setattr(device_access, "_DEV", tmp_path)
    monkeypatch.setattr(os, "access", lambda file, mode: file.name != "nvidia1")  # as a device cgroup answers
    missing = device_access.missing_for_cuda(tmp_path, 1, None)
    assert (missing, device_access.gpu_minors()) == (str(tmp_path / "nvidia1"), {0})
    assert is_obstacle(ProbeFailure("init", "CUDA_ERROR_NO_DEVICE", 100, missing_file=missing))


@pytest.mark.parametrize(
    ("hidden", "masked", "used", "verdict"),
    [
        (0, False, None, "unavailable mig_no_instances"),  # the kernel module says so, to anyone
        (None, False, 0, "unavailable mig_no_instances"),
        (None, True, 0, "unknown no_permission"),
        (None, False, None, "unknown no_permission"),  # NVML refuses the whole GPU's memory
        (7, False, 0, "unknown no_permission"),
    ],
)
def test_when_no_instances_means_none(hidden, masked, used, verdict):
    state = State(1)
    state.see(hidden_instances={address(0): hidden}, machine=Machine(container=True, masks_mig=masked))
    state.poll(0, instances=[], use=usage(used))
    assert state.verdicts() == [verdict]


def test_the_instances_that_we_see_are_judged_and_do_not_speak_for_the_rest():
    state = State(1)
    state.see(hidden_instances={address(0): 2})
    state.poll(0, instances=[usage()])
    (gpu,) = state.judge().gpus
    assert (gpu.state, gpu.instances[0].state) == ("unknown", "ready")
    state.probe(0, ProbeFailure("kernel", "CUDA_ERROR_LAUNCH_FAILED", 719, "cuCtxSynchronize"), "MIG-0", times=2)
    (gpu,) = state.judge().gpus
    assert (gpu.state, gpu.instances[0].state) == ("unknown", "unavailable")


def test_only_our_own_image_under_kubernetes_is_our_pod(tmp_path, monkeypatch):
    (tmp_path / "1").mkdir()
    (tmp_path / "1/mountinfo").write_text("812 29 0:97 / /run/nvidia/driver rw shared:1 - overlay overlay rw\n")
    variables = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "POD_NAME": "p", "POD_NAMESPACE": "s", "NODE_NAME": "n"}
    monkeypatch.setattr(os, "environ", variables)
    assert read_pod(tmp_path) is None
    variables["container"] = "gpu-health-exporter"
    assert read_pod(tmp_path) == Pod("p", "s", "n", privileged=False, has_driver_pod=True)
    variables["POD_GPUS"] = "all"
    (tmp_path / "self").mkdir()
    (tmp_path / "self/status").write_text("CapEff:\t0000000000200000\n")  # SYS_ADMIN alone
    assert (read_pod(tmp_path).asks_for_every_gpu, read_pod(tmp_path).privileged) == (True, False)
