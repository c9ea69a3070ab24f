"""A module or a device file that a job could get, and our sandbox can't, is no fault of the node."""

from dataclasses import replace

import pytest

from gpu_health.model.facts import Access, Driver, Machine, Trouble
from gpu_health.sources import device_access
from gpu_health.sources.device_access import LONGEST_WAIT_FOR_ROOT, DeviceAccess
from gpu_health.verdict.access_rules import root_could_help
from states import State, address

NOT_LOADED = Driver(Trouble("error", "nvmlInit", 9))


def lacking_gpu_1(how, minors, is_confined=True):
    state = State(1 if how == "never listed" else 2)
    for index, identity in state.seen.identities.items():
        state.node.identified(replace(identity, minor=index))
    if how == "erring":
        state.refuse(1, 999)
        state.log("NVRM: nvCheckOkFailedNoLog: Check failed: GPU lost from the bus [NV_ERR_GPU_IS_LOST] (0x0000000F)")
    else:
        state.card(1, driver="nvidia", model="a")
        state.list_gpus(0)
    state.see(access=Access(gpu_minors=frozenset(minors), is_confined=is_confined))
    state.wait(3)
    return state


@pytest.mark.parametrize("how", ["erring", "unlisted", "never listed"])
def test_a_gpu_is_lost_only_if_its_device_file_is_there(how):
    without, with_file = lacking_gpu_1(how, {0}), lacking_gpu_1(how, {0, 1})
    assert (without.verdicts(), root_could_help(without.facts())) == (["ready", "unknown no_permission"], True)
    assert (with_file.verdicts(), root_could_help(with_file.facts())) == (["ready", "unavailable gpu_lost"], False)
    assert 1 not in without.due()


@pytest.mark.parametrize("how", ["erring", "unlisted", "never listed"])
def test_a_file_that_nvml_was_free_to_make_excuses_nothing(how):
    assert lacking_gpu_1(how, {0}, is_confined=False).verdicts() == ["ready", "unavailable gpu_lost"]


@pytest.mark.parametrize(
    "line",
    [
        f"NVRM: Xid (PCI:{address(1)[:-2]}): 79, GPU has fallen off the bus.",
        f"NVRM: GPU {address(1)}: RmInitAdapter failed! (0x26:0x56:1463)",
    ],
)
def test_a_missing_file_does_not_excuse_a_gpu_that_the_kernel_blames(line):
    state = lacking_gpu_1("never listed", {0})
    state.log(line)
    assert state.verdicts() == ["ready", "unavailable gpu_lost"]


def test_a_missing_file_does_not_excuse_a_gpu_in_our_container():
    state = lacking_gpu_1("unlisted", {0})
    state.see(machine=Machine(container=True, own_image=True))
    assert state.verdicts() == ["ready", "unavailable gpu_lost"]


def test_root_is_not_asked_to_call_a_driver_that_hangs():
    state = lacking_gpu_1("unlisted", {0})
    state.see(troubles={0: Trouble("hung", "nvmlDeviceGetComputeMode")})
    assert not root_could_help(state.facts())


@pytest.mark.parametrize(
    ("gpus", "holder", "may_load", "reason", "is_asked"),
    [
        (2, "", True, "no_permission", True),
        (2, "", False, "driver_not_loaded", True),
        (2, "nouveau", True, "driver_not_loaded", True),
        (0, "", True, "driver_not_loaded", False),
    ],
)
def test_an_unloaded_driver_is_a_fault_unless_a_job_may_load_it(gpus, holder, may_load, reason, is_asked):
    state = State(0)
    for slot in range(gpus):
        state.card(slot, driver=holder)
    state.see(driver=NOT_LOADED, access=Access(driver_may_load=may_load))
    assert [found.reason for found in state.judge().conditions] == [reason]
    assert root_could_help(state.facts()) == is_asked


class Sandbox:
    def __init__(self, folder):
        self.folder, self.request = folder, folder / "needs-device-files"

    def access(self, may_ask_root=True):
        return DeviceAccess(self.folder, self.folder, may_ask_root)

    def load(self, *files):
        (self.folder / "module/nvidia").mkdir(parents=True, exist_ok=True)
        (self.folder / "module/nvidia/version").write_text("580.65.06\n")
        for name in files:
            (self.folder / name).touch()


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    monkeypatch.setattr(device_access, "_DEV", tmp_path)
    monkeypatch.setattr(device_access, "_HELPER", tmp_path / "nvidia-modprobe")
    monkeypatch.setattr(device_access, "is_modprobe_blocked", lambda: True)
    monkeypatch.setenv("RUNTIME_DIRECTORY", str(tmp_path))
    return Sandbox(tmp_path)


@pytest.mark.parametrize("root_answers", [True, False])
def test_the_driver_may_load_until_root_has_tried_or_never_comes(sandbox, root_answers):
    access = sandbox.access()
    assert access.read(0).driver_may_load
    access.ask_root(0)
    assert access.read(1).driver_may_load
    if root_answers:
        sandbox.request.unlink()
    access.ask_root(2)
    assert not access.read(3 if root_answers else LONGEST_WAIT_FOR_ROOT + 1).driver_may_load
    assert not access.has_grown
    access.withdraw_request()
    assert not sandbox.request.exists()


def test_each_step_of_a_load_is_news_once(sandbox):
    access = sandbox.access()
    access.read(0)
    access.ask_root(0)
    for step in (
        sandbox.load,
        lambda: sandbox.load("nvidiactl"),
        lambda: sandbox.load("nvidia0"),
        sandbox.request.unlink,
    ):
        step()
        access.read(1)
        assert access.has_grown
        access.reset_growth()
        access.read(1)
        access.read(1)
        assert not access.has_grown
    assert access.read(1) == Access(gpu_minors=frozenset({0}), is_confined=True)


@pytest.mark.parametrize("may_ask_root", [False, True])
@pytest.mark.parametrize(("mode", "may_load"), [(0o4755, True), (0o755, False)])
def test_with_no_answer_from_root_the_driver_may_load_if_jobs_have_the_helper(sandbox, mode, may_load, may_ask_root):
    (sandbox.folder / "nvidia-modprobe").touch()
    (sandbox.folder / "nvidia-modprobe").chmod(mode)
    access = sandbox.access(may_ask_root)
    access.ask_root(0)
    assert access.read(LONGEST_WAIT_FOR_ROOT + 1).driver_may_load == may_load


def test_a_probe_lacks_a_device_file_that_was_removed_under_nvml(sandbox, monkeypatch):
    sandbox.load("nvidiactl", "nvidia-uvm", "nvidia0")
    monkeypatch.setattr(device_access, "read_text", lambda path: "")
    missing = [device_access.missing_for_cuda(sandbox.folder, minor, None) for minor in (0, 1, None)]
    assert missing == ["", str(sandbox.folder / "nvidia1"), ""]


def test_a_try_of_roots_that_makes_no_file_is_no_news(sandbox):
    sandbox.load("nvidiactl", "nvidia0")
    access = sandbox.access()
    access.read(0)
    access.ask_root(0)
    sandbox.request.unlink()
    access.read(1)
    assert not access.has_grown


def test_a_driver_that_root_could_not_load_before_a_restart_is_not_excused_again(sandbox):
    assert not DeviceAccess(sandbox.folder, sandbox.folder, True, root_has_tried=True).read(0).driver_may_load
