"""A driver that is old, missing, failing, crashing or hung, and GPUs that come and go."""

import os
import signal

import pytest

from processes import alive, family
from rig import JOB, Exporter, becomes, soon

OWN_LOSS = "unavailable gpu_lost"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason", "state"),
    [
        ({"nvmlInitWithFlags": 9}, "driver_not_loaded", "unavailable"),
        ({"nvmlInitWithFlags": 4}, "no_permission", "unknown"),
        ({"nvmlInitWithFlags": "crash"}, "query_failed", "unknown"),
        ({"cuInit": 999}, "cuda_init_failed", "unavailable"),
        ({"cuInit": 802}, "fabric_not_ready", "unavailable"),
        ({"cuInit": 34}, "probes_unavailable", "ready"),
        ({"cuModuleLoadData": 221}, "probes_unavailable", "ready"),
    ],
    ids=str,
)
def test_node_wide_fault_shows_once_and_clears(node, fault, reason, state):
    node.fail(None, **fault)
    exporter = node.start()
    becomes(lambda: (exporter.node_reasons(), exporter.verdicts()), ({reason}, [state] * 2))
    node.fail(None, **dict.fromkeys(fault))
    becomes(lambda: (exporter.node_reasons(), exporter.verdicts()), (set(), ["ready"] * 2))
    assert not [each for each in exporter.status()["history"] if each["pci_bus_id"] and ":" in each["summary"]]


def test_mismatch_names_both_versions(node):
    node.configure(driver="570.124.06", library="570.124.04")
    node.fail(None, nvmlInitWithFlags=18)
    message = node.start().condition("driver_mismatch")["message"]
    assert "570.124.04" in message and "570.124.06" in message


def test_container_that_loses_its_devices(node):
    exporter = node.start()
    node.fail(None, nvml=999)
    becomes(lambda: (exporter.node_reasons(), exporter.verdicts()), ({"query_failed"}, ["unknown"] * 2))
    assert exporter.value("gpu_memory_total_bytes") is None
    node.fail(None, nvml=None)
    becomes(exporter.verdicts, ["ready"] * 2)


def test_only_gpu_is_lost_from_the_start(make_node):
    node = make_node(1)
    node.fail(None, nvml=15)
    exporter = node.start()
    assert (exporter.node_reasons(), exporter.verdicts()) == (set(), [OWN_LOSS])


def test_gpu_that_arrives_while_another_hangs(node):
    node.set(1, listed=False, on_bus=False)
    node.fail(0, nvmlDeviceGetComputeMode="hang")
    exporter = node.start(ready=False)
    soon(lambda: node.journal("hang"))
    node.repair(1)
    becomes(lambda: exporter.verdicts()[1:], ["ready"])
    node.repair(0)
    becomes(exporter.verdicts, ["ready"] * 2)


def test_passing_refusal_does_not_silence_a_reading(node):
    exporter = node.start("--poll.interval=500ms")
    node.fail(0, nvmlDeviceGetComputeMode=4)
    becomes(lambda: exporter.series("gpu_compute_mode", gpu=0), [])
    node.set(0, mode="prohibited", faults={})
    becomes(lambda: exporter.verdict(0), "unavailable compute_prohibited")


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["418.87.01", "450.51.06", "470.256.02", "535.54.03", "550.54.15"])
def test_old_drivers(make_node, driver):
    node = make_node(3)
    has_mig = not driver.startswith("418")
    node.configure(driver=driver)
    node.set(1, mode="exclusive_process", processes=[(JOB, 900, None), (JOB + 1, 700, None)])
    node.set(2, mig=has_mig, instances=1)
    exporter = node.start()
    becomes(lambda: exporter.labels("gpu_probe_success", "gpu"), {"0", "2"})
    assert exporter.verdicts() == ["ready", "busy exclusive_held exclusive_mode", "ready"]
    assert [each["pid"] for each in exporter.status()["gpus"][1]["processes"]] == [JOB, JOB + 1]
    assert exporter.value("gpu_temperature_celsius", gpu=0) == 34
    assert exporter.value("gpu_recovery_action") is None
    node.xid_event(0, 13)
    becomes(lambda: exporter.value("gpu_xid_errors_total"), 1)


@pytest.mark.parametrize("call", ["nvml", "nvmlDeviceGetPcieThroughput"])
def test_one_hung_gpu_does_not_blind_the_rest(node, call):
    exporter = node.start("--poll.timeout=2s")
    workers = node.journal("nvml_open")
    node.fail(0, **{call: "hang"})
    becomes(exporter.verdicts, ["unavailable driver_hung", "ready"])
    assert exporter.value("gpu_memory_total_bytes", gpu=0) is None
    node.set(1, mode="prohibited")
    becomes(exporter.verdicts, ["unavailable driver_hung", "unavailable compute_prohibited"])
    assert exporter.get("/-/healthy").status == 200
    node.fail(0, **{call: None})
    becomes(lambda: exporter.verdict(0), "ready")
    assert node.journal("nvml_open") == workers


@pytest.mark.slow
def test_slow_is_stale_between_polls_but_not_hung(node):
    node.fail(0, nvml=0.1)  # a whole poll takes longer than the timeout, but no one call does
    exporter = node.start("--poll.timeout=2s", "--probe.interval=0")
    first = exporter.value("gpu_last_poll_timestamp_seconds", gpu=0)
    soon(lambda: exporter.value("gpu_last_poll_timestamp_seconds", gpu=0) > first)
    assert {event["summary"] for event in exporter.status()["history"]} == {"ready", "unknown: query_failed"}


def test_driver_hung_from_the_start(node):
    node.fail(None, nvml="hang", cuda="hang")
    exporter = node.start("--poll.timeout=300ms")
    assert (exporter.node_reasons(), exporter.verdicts()) == ({"driver_hung"}, ["unavailable"] * 2)
    assert exporter.value("gpu_driver_up") == 0
    everyone = family(exporter.process.pid)
    assert exporter.stop() == 0
    becomes(lambda: any(map(alive, everyone)), False)


def test_not_ready_until_the_first_poll(node):
    node.fail(None, nvmlInitWithFlags="hang")
    exporter = node.start(ready=False)
    assert (exporter.get("/-/ready").status, exporter.get("/-/healthy").status) == (503, 200)
    assert (exporter.verdicts(), exporter.value("gpu_available")) == (["unknown"] * 2, None)
    node.fail(None, nvmlInitWithFlags=None)
    exporter.wait_until_ready()


@pytest.mark.slow
def test_gpus_whose_query_crashes_are_left_out(make_node):
    node = make_node(4)
    node.fail(1, nvmlDeviceGetComputeMode="crash")
    node.fail(3, nvmlDeviceGetPcieThroughput="crash")
    exporter = node.start("--probe.interval=0")
    becomes(exporter.verdicts, ["ready", "unknown query_failed", "ready", "unknown query_failed"])
    node.repair(1)
    node.repair(3)
    becomes(exporter.verdicts, ["ready"] * 4)


def test_crash_while_waiting_for_events_costs_only_those(node):
    node.fail(None, nvmlEventSetWait="crash")
    exporter = node.start("--probe.interval=0")
    becomes(lambda: "crashed" in exporter.status()["sources"].get("nvml_events", {}).get("detail", ""), True)
    becomes(exporter.verdicts, ["ready"] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_worker_that_is_killed_or_stopped_is_replaced(node, how):
    exporter = node.start("--poll.timeout=1s", "--probe.interval=0")
    worker = node.journal("nvml_open")[-1]["pid"]
    os.kill(worker, how)
    node.set(0, mode="prohibited")
    becomes(lambda: (exporter.verdict(0), alive(worker)), ("unavailable compute_prohibited", False))


def test_children_die_with_the_daemon(node):
    node.fail(None, cuCtxCreate="hang")
    exporter = node.start()
    soon(lambda: node.journal("hang"))
    everyone = family(exporter.process.pid)
    exporter.stop(signal.SIGKILL)
    becomes(lambda: any(map(alive, everyone)), False)


@pytest.mark.slow
def test_labels_stay_when_nvml_renumbers_and_across_a_restart(make_node):
    def labels(exporter):
        return [(s.labels["gpu"], s.labels["uuid"], s.labels["serial"]) for s in exporter.series("gpu_info")]

    node = make_node(3)
    learnt = [(str(gpu["slot"]), gpu["uuid"], gpu["serial"]) for gpu in node.gpus]
    first = node.start()
    node.set(0, listed=False, on_bus=False)
    node.set(2, mode="prohibited")
    expected = [OWN_LOSS, "ready", "unavailable compute_prohibited"]
    becomes(lambda: (first.verdicts(), labels(first)), (expected, learnt))
    first.stop()
    second = node.start()
    assert (second.verdicts(), labels(second)) == (expected, learnt)


@pytest.mark.slow
def test_new_card_in_a_slot_starts_clean(node):
    exporter = node.start()
    node.xid(1, 95)
    becomes(lambda: exporter.verdict(1), "unavailable xid_fault")
    exporter.after_polls()
    node.set(1, uuid="GPU-11111111-2222-3333-4444-555555555555")
    becomes(lambda: (exporter.verdict(1), exporter.value("gpu_xid_errors_total")), ("ready", None))


@pytest.mark.slow
def test_which_gpus_on_the_bus_are_ours(make_node):
    node = make_node(3)
    node.set(1, listed=False)
    node.set(2, listed=False, pci_driver="vfio-pci")
    exporter = node.start()
    assert exporter.verdicts() == ["ready", OWN_LOSS]
    assert "--expect.gpus=1" in exporter.condition("gpu_lost")["fix"]
    exporter.stop()
    assert node.start("--expect.gpus=1").verdicts() == ["ready"]


def test_junk_from_nvml(node):
    junk = [(2**32 - 1, 100, None), (0, 100, None), (JOB, 100, None)]
    node.set(0, name='\udcf8 "quoted"\n\\', processes=junk, hides_process_memory=True)
    node.read(0, celsius=2**31 - 1, power_mw=2**32 - 1)
    exporter = node.start()
    assert exporter.verdict(0) == "ready"
    assert exporter.labels("gpu_info", "name", gpu=0) == {'\ufffd "quoted"\ufffd\\'}
    assert exporter.value("gpu_processes", gpu=0) == 1
    for name in ("gpu_temperature_celsius", "gpu_power_watts", "gpu_owner_memory_bytes"):
        assert exporter.value(name, gpu=0) is None


def test_without_a_driver_it_never_falls_back_to_the_simulator(node):
    (node.folder / "libnvidia-ml.so.1").write_text("not a library")  # it hides a real one, if there is one
    command = [node.program[0], "-m", "gpu_health", *node.paths()]
    node.exporters.append(exporter := Exporter(command, node.folder / "log", {"LD_LIBRARY_PATH": str(node.folder)}))
    exporter.wait_for_port()
    becomes(exporter.node_reasons, {"driver_not_loaded"})
    assert exporter.labels("gpu_exporter_build_info", "demo") == {"false"}


def test_a_slow_reading_that_hangs_stays_hung_under_new_workers(make_node):
    node = make_node(1)
    node.fail(0, nvmlDeviceGetPcieThroughput="hang")
    exporter = node.start("--poll.timeout=500ms", "--probe.interval=0", ready=False)
    soon(lambda: exporter.value("gpu_condition", reason="driver_hung"))
    workers = len(node.journal("nvml_open"))
    soon(lambda: len({each["pid"] for each in node.journal("hang")}) > workers)
    exporter.after_polls(2)
    assert exporter.verdicts() == ["unavailable driver_hung"]
    assert exporter.status()["history"][0]["summary"] == "unavailable: driver_hung"
    node.repair(0)
    becomes(exporter.verdicts, ["ready"])


def test_a_crash_is_not_blamed_on_a_neighbour_that_is_only_slow(node):
    node.fail(0, nvmlDeviceGetMigMode=1.3, nvmlDeviceGetComputeMode="crash")
    node.fail(1, nvmlDeviceGetComputeMode=0.6)
    exporter = node.start("--probe.interval=0", ready=False)
    becomes(exporter.verdicts, ["unknown query_failed", "ready"])
    assert "left_out=1" not in exporter.log.read_text()
