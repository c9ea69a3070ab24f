"""Compute modes, MIG and memory: what each makes of a GPU's state."""

import pytest

from rig import JOB, becomes

FULL = 81_300


def test_healthy_node(make_node):
    node = make_node(4)
    exporter = node.start()
    becomes(lambda: exporter.value("gpu_probe_success"), 4)
    assert exporter.verdicts() == ["ready"] * 4
    assert exporter.node_reasons() == set()
    assert [exporter.value("gpu_devices", seen_by=by) for by in ("pci", "nvml", "cuda")] == [4, 4, 4]
    becomes(lambda: exporter.labels("gpu_exporter_source_up", "source"), {"nvml_events", "kmsg", "cuda", "state"})
    assert node.driver_users().isdisjoint({exporter.process.pid})


@pytest.mark.slow
def test_one_cause_gives_one_reason(make_node):
    cases = [
        ({}, "ready"),
        ({"processes": [(JOB, 40_000, None)]}, "ready"),
        ({"processes": [(JOB, FULL, None)]}, "busy memory_full"),
        ({"mode": "exclusive_process"}, "ready exclusive_mode"),
        ({"mode": "exclusive_process", "graphics": [(JOB, 300, None)]}, "ready exclusive_mode"),
        ({"mode": "exclusive_process", "leaked_mib": 400}, "busy exclusive_held exclusive_mode"),
        ({"mode": "prohibited"}, "unavailable compute_prohibited"),
        ({"mig": True}, "unavailable mig_no_instances"),
        ({"mig": True, "empty_mig_is_listed": True}, "unavailable mig_no_instances"),
        ({"mig_pending": True}, "degraded mig_change_pending"),
        ({"hidden_from_cuda": True}, "unavailable cuda_invisible"),
        ({"faults": {"nvml": 15}}, "unavailable gpu_lost"),
        ({"faults": {"nvmlDeviceGetUtilizationRates": 16}}, "unavailable reset_required"),
        ({"faults": {"nvmlDeviceGetMemoryInfo": 999}}, "unknown query_failed"),
        ({"faults": {"cuCtxCreate": 46}, "readings": {"recovery_action": 1}}, "unavailable reset_required"),
        ({"faults": {"cuInit": 802}, "readings": {"fabric_state": 2}}, "unavailable fabric_not_ready"),
    ]
    node = make_node(len(cases))
    for slot, (setup, _) in enumerate(cases):
        node.set(slot, **setup)
    exporter = node.start("--probe.interval=1h")
    becomes(exporter.verdicts, [verdict for _, verdict in cases])
    becomes(lambda: exporter.value("gpu_probe_failures_total", gpu=15) >= 2, True)
    assert (exporter.verdicts(), exporter.node_reasons()) == ([verdict for _, verdict in cases], set())
    assert [exporter.value("gpu_available", gpu=gpu) for gpu in (0, 2, 6, 9, 13)] == [1, 0, 0, 1, None]
    assert exporter.value("gpu_node_gpus_available") == exporter.value("gpu_available")
    assert exporter.value("gpu_node_gpus", state="busy") == 2
    for gpu in exporter.status()["gpus"]:
        assert all(value or key == "makes_unfit" for each in gpu["conditions"] for key, value in each.items())


def test_holder_of_an_exclusive_gpu_is_named_unless_it_is_an_mps_server(node):
    node.process(JOB + 1, "nvidia-cuda-mps-server")
    node.set(0, mode="exclusive_process", processes=[(JOB, 900, None)])
    node.set(1, mode="exclusive_process", processes=[(JOB + 1, 30, None), (JOB, 900, None)])
    exporter = node.start()
    assert exporter.verdicts() == ["busy exclusive_held exclusive_mode", "ready exclusive_mode"]
    assert str(JOB) in exporter.condition("exclusive_held")["message"]
    assert exporter.labels("gpu_mps_server_running", "gpu") == {"1"}


@pytest.mark.slow
def test_mig_gpu_is_busy_or_failed_only_as_far_as_its_instances_are(node):
    node.set(1, mig=True, instances=2, processes=[(JOB, 10_000, 0)])
    exporter = node.start()
    becomes(lambda: exporter.value("gpu_probe_success", gpu=1), 1)
    assert (exporter.verdict(1), exporter.value("gpu_mig_available")) == ("ready", 1)
    assert exporter.labels("gpu_mig_condition", "reason") == {"memory_full"}
    node.run(1, JOB + 1, 10_000, instance=1)
    becomes(lambda: exporter.verdict(1), "busy memory_full")
    node.set(1, processes=[(JOB, 100, 0)], faults={"cuCtxCreate": 999})
    becomes(lambda: exporter.verdict(1), "degraded probe_failed")
    node.set(1, processes=[])
    becomes(lambda: exporter.verdict(1), "unavailable probe_failed")
    node.set(1, mig=False, faults={})
    becomes(lambda: (exporter.verdict(1), exporter.series("gpu_mig_info")), ("ready", []))


def test_site_policy(node):
    node.set(0, mode="prohibited")
    node.set(1, mig=True, instances=1)
    flags = ("--expect.gpus=3", "--expect.mig=disabled", "--condition.effect=compute_prohibited=notice")
    exporter = node.start(*flags)
    assert exporter.verdicts() == ["ready compute_prohibited", "degraded config_mismatch"]
    assert exporter.node_reasons() == {"gpu_missing"}
    assert exporter.condition("config_mismatch")["fix"].endswith(f"nvidia-smi -i {node.gpus[1]['address']} -mig 0")


@pytest.mark.slow
def test_a_change_is_logged_once_and_keeps_its_start(node):
    exporter = node.start()
    node.set(0, mode="prohibited")
    becomes(lambda: exporter.verdict(0), "unavailable compute_prohibited")
    since = exporter.condition("compute_prohibited")["since"]
    exporter.after_polls(8)
    assert exporter.condition("compute_prohibited")["since"] == since
    assert exporter.log.read_text().count("reasons=compute_prohibited") == 1
    assert exporter.status()["history"][0]["summary"] == "unavailable: compute_prohibited"
