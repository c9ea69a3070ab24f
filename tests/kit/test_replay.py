"""A driver's recorded answers give the verdict and the readings that they gave on its machine."""

import ctypes
import json
from types import SimpleNamespace

import pynvml
import pytest

from programs import ROOT
from replaying import PROGRAM, assert_replays
from rig import run
from tools.realcard import host
from tools.realcard.recorder import Recorder
from tools.realcard.replay import NVML_NOT_SUPPORTED, Replay, lay_out

RECORDINGS = ROOT / "tests/data/recordings"
SCENES = [
    pytest.param(path, name, id=f"{path.stem}-{name}")
    for path in sorted(RECORDINGS.glob("*.json"))
    for name in json.loads(path.read_text())["scenes"]
]


@pytest.mark.parametrize(("recording", "scene"), SCENES)
def test_recorded_scene(recording, scene, tmp_path):
    assert_replays(recording, scene, tmp_path)


def replay_of(path):
    lines = map(json.loads, path.read_text().splitlines())
    return Replay({key: answer for line in lines for key, answer in line["answers"].items()}, NVML_NOT_SUPPORTED)


def handle(library, index):
    device = pynvml.c_nvmlDevice_t()
    assert library.nvmlDeviceGetHandleByIndex_v2(ctypes.c_uint(index), ctypes.byref(device)) == 0
    return device


def clock(library, index, kind):
    mhz = ctypes.c_uint()
    return library.nvmlDeviceGetClockInfo(handle(library, index), ctypes.c_uint(kind), ctypes.byref(mhz)), mhz.value


def fields(library, *ids):
    batch = (pynvml.c_nvmlFieldValue_t * len(ids))(*(pynvml.c_nvmlFieldValue_t(fieldId=field) for field in ids))
    assert library.nvmlDeviceGetFieldValues(handle(library, 0), ctypes.c_int(len(ids)), batch) == 0
    return [(field.nvmlReturn, field.value.ullVal) for field in batch]


def processes(library, room):
    count, buffer = ctypes.c_uint(room), ctypes.create_string_buffer(24 * room)
    code = library.nvmlDeviceGetComputeRunningProcesses_v3(handle(library, 0), ctypes.byref(count), buffer)
    return code, count.value


@pytest.fixture
def recorder(node, tmp_path, monkeypatch):
    from gpu_health.simulator.nvml_library import NvmlLibrary

    for name, value in node.launcher().environment.items():
        monkeypatch.setenv(name, value)
    return Recorder(NvmlLibrary(), str(tmp_path / "calls"))


def test_answers_go_by_call_and_arguments_not_by_order(node, recorder, tmp_path):
    node.read(0, sm_mhz=1000, memory_mhz=2000)
    node.read(1, sm_mhz=1500)
    for index, kind in ((0, pynvml.NVML_CLOCK_SM), (0, pynvml.NVML_CLOCK_MEM), (1, pynvml.NVML_CLOCK_SM)):
        clock(recorder, index, kind)
    replay = replay_of(tmp_path / "calls")
    assert clock(replay, 1, pynvml.NVML_CLOCK_SM) == (0, 1500)
    assert clock(replay, 0, pynvml.NVML_CLOCK_MEM) == clock(replay, 0, pynvml.NVML_CLOCK_MEM) == (0, 2000)
    assert clock(replay, 1, pynvml.NVML_CLOCK_MEM) == (pynvml.NVML_ERROR_NOT_SUPPORTED, 0)
    assert replay.nvmlDeviceGetFanSpeed(handle(replay, 0), None) == pynvml.NVML_ERROR_NOT_SUPPORTED


def test_another_batch_of_fields_is_answered_field_by_field(node, recorder, tmp_path):
    node.read(0, memory_celsius=61, pcie_replays=7)
    celsius, replays = pynvml.NVML_FI_DEV_MEMORY_TEMP, pynvml.NVML_FI_DEV_PCIE_REPLAY_COUNTER
    fields(recorder, celsius, replays)
    answers = fields(replay_of(tmp_path / "calls"), replays, pynvml.NVML_FI_DEV_ECC_CURRENT, celsius)
    assert answers == [(0, 7), (pynvml.NVML_ERROR_NOT_SUPPORTED, 0), (0, 61)]


def test_a_list_of_processes_needs_room(node, recorder, tmp_path):
    node.set(0, processes=[(pid, 100, None) for pid in (11, 12, 13)])
    processes(recorder, 16)
    replay = replay_of(tmp_path / "calls")
    assert processes(replay, 3) == (0, 3)
    assert processes(replay, 2) == (pynvml.NVML_ERROR_INSUFFICIENT_SIZE, 3)


def test_a_symbol_that_the_driver_lacked_is_missing(tmp_path):
    assert not hasattr(Recorder(SimpleNamespace(), str(tmp_path / "calls")), "nvmlEventSetWait_v2")
    assert not hasattr(replay_of(tmp_path / "calls"), "nvmlEventSetWait_v2")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[]", "not a recording of format 1"),
        ('{"format": 1, "scenes": {"full": {}}}', "no scene 'first'; it has full"),
        ('{"format": 1, "scenes": {"first": {}}}', "missing or malformed: 'host'"),
        ('{"format": 1, "scenes": {"first": {"host": {"folders": ["../x"]}}}}', "leads out of the scene's folder"),
    ],
)
def test_a_bad_recording_is_named(content, message, tmp_path):
    (tmp_path / "bad.json").write_text(content)
    done = run(tmp_path / "bad.json", "first", "check", program=PROGRAM, env={"TMPDIR": str(tmp_path)})
    assert done.returncode == 1
    assert message in done.stderr


def test_a_gpu_and_its_slot_are_laid_out_as_they_were(tmp_path):
    sysfs, gpu, disk = tmp_path / "real", "0000:18:00.0", "0000:19:00.0"
    port = sysfs / "devices/pci0000:17/0000:17:01.0"
    (sysfs / "bus/pci/devices").mkdir(parents=True)
    for address, vendor in {gpu: "0x10de", disk: "0x144d"}.items():
        (port / address).mkdir(parents=True)
        (port / address / "vendor").write_text(vendor)
        (port / address / "driver").symlink_to("../../../../bus/pci/drivers/nvidia")
        (sysfs / "bus/pci/devices" / address).symlink_to(f"../../../{port.relative_to(sysfs)}/{address}")
    (port / "max_link_width").write_text("8")
    lay_out({"host": host.capture(tmp_path / "no-proc", sysfs, []), "answers": {}}, tmp_path / "replay")
    [device] = (tmp_path / "replay/sys/bus/pci/devices").iterdir()
    assert (device.name, (device / "driver").readlink().name) == (gpu, "nvidia")
    assert (device.resolve().parent / "max_link_width").read_text() == "8"
