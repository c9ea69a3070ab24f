"""The status page's words."""

import pytest

from gpu_health.outputs import phrases
from gpu_health.status import usability


def conditions(**effects):
    return [{"reason": reason, "effect": effect} for reason, effect in effects.items()]


def device(state, instances=(), **effects):
    available = None if state == "unknown" else state in ("ready", "degraded")
    return {"state": state, "available": available, "conditions": conditions(**effects), "mig_instances": instances}


def node(*gpus, ready=True, **effects):
    return {"ready": ready, "gpus": gpus, "conditions": conditions(**effects)}


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (node(device("ready"), probes_unavailable="notice"), "Every GPU can be used"),
        (node(device("ready"), device("degraded")), "Every GPU can be used, 1 degraded"),
        (node(device("unknown"), device("unavailable")), "1 of 2 GPUs can't be used"),
        (node(device("unknown"), device("busy")), "Can't tell whether 1 of 2 GPUs can be used"),
        (node(device("degraded", [device("unavailable"), device("ready")])), "1 MIG instance can't be used"),
        (node(device("ready"), gpu_missing="unavailable"), "GPUs are missing"),
        (node(device("ready"), probes_unavailable="unavailable"), "The node has a fault"),
        (node(driver_not_loaded="unavailable"), "No GPU can be used"),
        (node(ready=False), "Can't tell whether the GPUs can be used"),
        (node(), "No GPU was found"),
    ],
)
def test_headline(status, expected):
    assert usability.headline(status)[0] == expected


def test_an_instance_is_not_blamed_for_its_siblings_trouble_or_a_missing_gpu():
    well, failed = device("degraded"), device("unavailable", probe_failed="unavailable")
    gpu = device("degraded", [well, failed], probe_failed="degraded", power_brake="degraded", persistence_off="notice")
    status = node(gpu, gpu_missing="unavailable", driver_lockup="degraded")

    def causes(instance):
        return [(found["reason"], holder) for found, holder in usability.causes(status, gpu, instance)]

    assert causes(well) == [("driver_lockup", None), ("power_brake", gpu)]
    assert causes(failed) == [*causes(well), ("probe_failed", failed)]


@pytest.mark.parametrize(("state", "why"), [("ready", "not probed yet"), ("unavailable", "can't be probed")])
def test_why_there_is_no_proof(state, why):
    unproved = device(state) | {"proof": None, "probe": {"error": None, "skipped": None}}
    assert phrases.proof(unproved, node()) == f"never ({why})"
