"""Which NVML calls each poll makes: few, and yet every fault shows in the first poll after it."""

import functools
from collections import Counter
from types import SimpleNamespace

import pynvml
import pytest

from gpu_health.children.nvml import calls, derived_readings, events, poller, slow_readings
from gpu_health.children.nvml.messages import QueryTurns
from gpu_health.children.nvml.schedule import DaemonRequests
from gpu_health.simulator.nvml_library import NvmlLibrary
from rig import JOB
from states import State

INTERVAL = 5
POLLS_A_MINUTE, POLLS_A_SCRAPE = 12, 3
PEERS_CALLS_A_MINUTE = 216  # of nvitop-exporter, for each GPU
SHARE_OF_THE_NODES_CALLS = (POLLS_A_MINUTE + 60 / events._LONG_WAIT) / 8  # counting the GPUs, and waiting for Xids
BUSY = {"utilization": 100, "clock_events": 0}
A100 = {"newer_fields": None, "gpm": 0, "fabric_state": 0, "margin_celsius": None, "unrepairable": None}


class CountedLibrary:
    def __init__(self):
        self._library, self.calls = NvmlLibrary(), Counter()

    def __getattr__(self, symbol):
        return functools.partial(self._count, symbol, getattr(self._library, symbol))

    def _count(self, symbol, function, *arguments):
        self.calls[symbol.partition("_")[0].removeprefix("nvmlDeviceGet")] += 1
        return function(*arguments)


class PolledGpu:
    """The worker's poller for GPU 0, with no threads and no waiting."""

    def __init__(self, monkeypatch, follows_scrapes):
        self.library, self.demand, self.sent = CountedLibrary(), DaemonRequests(), []
        monkeypatch.setattr(pynvml, "nvmlLib", self.library)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        monkeypatch.setattr(poller, "send", lambda message, may_wait=False: self.sent.append(message))
        options = {"interval": INTERVAL, "timeout": 3600, "suspects": [], "follows_scrapes": follows_scrapes}
        self.poller = poller.Poller(
            0, events.XidEventListener(QueryTurns(0, 0)), QueryTurns(0, 0), options, self.demand
        )

    def poll(self, times=1, is_look=False):
        """Returns the last message. `calls` has what these polls asked."""
        self.library.calls.clear()
        for _ in range(times):
            self.poller.is_due = not is_look
            self.poller.poll()
        self.calls = +self.library.calls
        return self.sent[-1]

    def reading(self, key):
        return self.poll()["telemetry"].get(key)


@pytest.fixture
def start(node, monkeypatch):
    """Gives a GPU just after its first polls, so that the next four are not sixth polls."""
    for name, value in node.launcher().environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(calls.NvmlCaller, "start", lambda caller, work: None)
    monkeypatch.setattr(derived_readings, "_SHORTEST_SPAN", -1)
    monkeypatch.setattr("gpu_health.children.nvml.fields.driver_version", [580, 95])

    def start(follows_scrapes=True, **readings):
        node.read(0, **readings)
        gpu = PolledGpu(monkeypatch, follows_scrapes)
        slow: slow_readings.SlowReadings = gpu.poller.slow
        slow._wakeup = SimpleNamespace(set=lambda: slow._card.read())
        gpu.poll(2)
        return gpu

    return start


@pytest.mark.parametrize(
    ("readings", "has_job"),
    [
        (BUSY, True),
        ({}, False),
        ({"pcie_generation": 1, "pstate": 8}, False),
        (BUSY | {"gpm": 0, "fabric_state": 0}, True),
    ],
    ids=["busy H100", "idle H100", "sleeping link", "no fabric"],
)
def test_a_minute_takes_no_more_calls_than_the_peers(node, start, readings, has_job):
    gpu = start(**readings)
    gpu.poll(POLLS_A_MINUTE)  # past the readings that are taken once
    node.set(0, processes=[(JOB, 1000, None)] if has_job else [])
    gpu.poll()
    total = SHARE_OF_THE_NODES_CALLS
    for number in range(POLLS_A_MINUTE):
        node.set(0, processes=[(JOB, 2000 + number, None)] if has_job else [])  # the job keeps allocating
        gpu.demand.scrapes += number % POLLS_A_SCRAPE == 0
        assert gpu.poll()["kind"] == "poll"
        total += gpu.calls.total()
    assert total <= PEERS_CALLS_A_MINUTE


def test_the_calls_of_a_poll_with_nothing_else_due(node, start):
    node.run(0, JOB, 1000)
    gpu = start(**BUSY)
    gpu.poll()
    names = """UUID FieldValues UtilizationRates CurrentClocksEventReasons ClockInfo CurrPcieLinkGeneration
    CurrPcieLinkWidth GpuFabricInfoV MigMode ComputeRunningProcesses MemoryInfo ComputeMode"""
    assert gpu.calls == Counter(names.split())


@pytest.mark.parametrize(
    ("before", "change", "key", "value"),
    [
        ({}, {"nvlinks_up": 17}, "gpu_nvlinks:down", 1),
        ({}, {"nvlinks_up": 0}, "gpu_nvlinks:down", 18),
        ({}, {"pcie_width": 4}, "gpu_pcie_link_width", 4),
        ({}, {"recovery_action": 1}, "gpu_recovery_action", 1),
        ({}, {"remap_failed": 1}, "gpu_row_remap_failed", 1),
        ({}, {"fabric_health": 2}, "gpu_fabric_ready", 0),
        ({"vgpu_licensed": 1}, {"vgpu_licensed": 0}, "gpu_vgpu_licensed", 0),
        # What a rule needs only at times is fresh at those times.
        ({}, BUSY | {"sm_mhz": 300}, "gpu_clock_hertz:sm", 300e6),
        ({"pcie_generation": 1, "pstate": 8}, {"pstate": 0}, "gpu_performance_state", 0),
        ({}, {"clock_events": 0x40, "celsius": 93}, "gpu_temperature_celsius", 93),
        # What changes only with a sign is read with that sign.
        ({}, {"ecc_uncorrected": 1, "sram_threshold_exceeded": 1}, "gpu_sram_threshold_exceeded", 1),
        ({}, {"ecc_uncorrected": 1, "tpc_repair_pending": 1}, "tpc_repair_pending", 1),
        ({}, {"remap_failed": 1, "unrepairable": 1}, "gpu_memory_unrepairable", 1),
        ({"newer_fields": None}, {"fabric_health": 3, "nvlinks_up": 16}, "gpu_nvlinks:up", 16),
        # A clock event that has no series still explains a low clock.
        (BUSY, {"clock_events": 0x200}, "any_clock_event", 1),
    ],
)
def test_a_fault_shows_in_the_next_poll(node, start, before, change, key, value):
    gpu = start(**before)
    assert gpu.reading(key) != value
    node.read(0, **change)
    assert gpu.reading(key) == value


def test_a_flag_that_comes_just_after_its_sign_shows_in_the_next_poll(node, start):
    gpu = start()
    node.read(0, ecc_uncorrected=1)
    gpu.poll()
    node.read(0, channel_repair_pending=1)
    assert gpu.reading("channel_repair_pending") == 1
    gpu.poll()
    assert "RepairStatus" not in gpu.calls


def test_one_sensors_error_has_the_others_read_at_once_and_until_they_answer(node, start):
    gpu = start(**A100)
    sensors = ("nvmlDeviceGetPowerUsage", "nvmlDeviceGetTemperatureV", "nvmlDeviceGetEncoderUtilization")
    node.fail(0, **dict.fromkeys(sensors, 999))
    for polls in (1, 2):
        poll = gpu.poll(polls)
        assert set(poll["erring"]) == {"gpu_power_watts", "gpu_temperature_celsius", "gpu_encoder_utilization_ratio"}
        assert poll["telemetry"].keys().isdisjoint(poll["erring"])
    node.fail(0, nvmlDeviceGetTemperatureV=None)
    assert gpu.reading("gpu_temperature_celsius") == 34


def test_fields_that_give_an_error_are_read_by_single_calls(node, start):
    gpu = start()
    node.fail(0, nvmlDeviceGetFieldValues=999)
    telemetry = gpu.poll()["telemetry"]
    assert (telemetry["gpu_nvlinks:up"], telemetry["gpu_power_watts"]) == (18, 71)
    node.fail(0, nvmlDeviceGetFieldValues=None)
    gpu.poll()
    assert gpu.calls.keys().isdisjoint({"NvLinkState", "PowerUsage"})


def test_without_the_field_links_are_read_at_every_sixth_poll_and_twice_after_an_alarm(start):
    gpu = start(**A100)

    def polls_that_read_links(count):
        return [number for number in range(count) if gpu.poll() and gpu.calls["NvLinkState"]]

    assert polls_that_read_links(11) == [4, 10]
    gpu.demand.alarms += 1
    assert polls_that_read_links(6) == [0, 1, 5]


def test_telemetry_is_read_for_a_scrape_and_else_at_every_sixth_poll(node, start):
    gpu = start()
    node.read(0, celsius=50)
    assert gpu.reading("gpu_temperature_celsius") == 34
    gpu.demand.scrapes += 1
    assert gpu.reading("gpu_temperature_celsius") == 50
    node.read(0, celsius=60)
    assert [gpu.reading("gpu_temperature_celsius") for _ in range(6)] == [50] * 5 + [60]


def test_a_command_reads_telemetry_at_every_poll(node, start):
    gpu = start(follows_scrapes=False)
    node.read(0, celsius=50)
    assert gpu.reading("gpu_temperature_celsius") == 50


def test_a_look_reads_everything(node, start):
    gpu = start(**A100)
    node.read(0, celsius=50, nvlinks_up=3, persistence=0)
    node.set(0, graphics=[(JOB, 0, None)])
    poll = gpu.poll(is_look=True)
    keys = ("gpu_temperature_celsius", "gpu_nvlinks:up", "gpu_persistence_enabled")
    assert ([poll["telemetry"][key] for key in keys], poll["usage"]["graphics"]) == ([50, 3, 0], [(JOB, 0)])


def test_memory_that_no_compute_process_holds_has_the_other_lists_read(node, start):
    node.run(0, JOB, 1000)
    gpu = start()
    node.set(0, graphics=[(JOB + 1, 300, None)], leaked_mib=300)
    assert gpu.poll()["usage"]["graphics"] == [(JOB + 1, 300 * 2**20)]


def test_a_lost_gpu_shows_in_the_next_poll_and_its_return_is_read_in_full(node, start):
    gpu = start()
    node.fail(0, nvml=15)
    assert gpu.poll()["code"] == 15
    node.fail(0, nvml=None)
    node.read(0, unrepairable=1)
    assert gpu.reading("gpu_memory_unrepairable") == 1


def test_telemetry_goes_stale_by_its_own_age_and_not_by_its_polls():
    state = State(gpus=1)
    fresh = {"gpu_utilization_ratio": 1, "any_clock_event": 0, "gpu_clock_hertz:sm": 1e9}
    readings = fresh | {"gpu_temperature_celsius": 60}
    state.poll(0, readings=readings, scraped_at=state.now - state.policy.stale_after + 10)
    state.wait(9, polls=0)
    assert state.facts().gpus[0].poll.telemetry == readings
    state.wait(2, polls=0)
    assert state.judge().gpus[0].poll.telemetry == fresh
