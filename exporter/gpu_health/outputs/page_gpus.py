"""Renders the GPUs on the status page: the list of problems at the top, and a card for each GPU."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

from gpu_health.model.reasons import REASONS
from gpu_health.model.status import (
    ConditionStatus,
    DeviceStatus,
    GpuStatus,
    InstanceStatus,
    Status,
    StepStatus,
    gpu_label,
)
from gpu_health.outputs import phrases
from gpu_health.outputs.markup import Markup, joined, moment_and_age, tag
from gpu_health.status import usability
from gpu_health.status.usability import LeadingCondition

# The readings on a card. Each has a label, a telemetry key and a format.
_READINGS = (
    ("Load", "gpu_utilization_ratio", "{:.0%}"),
    ("Temperature", "gpu_temperature_celsius", "{:.0f} °C"),
    ("Power", "gpu_power_watts", "{:.0f} W"),
    ("PCIe", "gpu_pcie_link_width", "x{:.0f}"),
    ("NVLinks", "gpu_nvlinks:up", "{:.0f} up"),
    ("ECC", "gpu_ecc_errors_total:uncorrected", "{:.0f} uncorrected"),
)


def _anchor(holder: GpuStatus | InstanceStatus | None) -> str:
    """Returns the HTML id of the node, a GPU or a MIG instance. The id stays the same when GPUs are renumbered."""
    if holder is None:
        return "node"
    if "mig_uuid" in holder:
        return cast(InstanceStatus, holder)["mig_uuid"]
    return f"gpu-{holder['pci_bus_id'] or holder['gpu']}"


def _badge(state: str) -> Markup:
    return tag(f"span.badge.{state}", state)


def _runbook_link(condition: ConditionStatus) -> Markup:
    # The path is relative, so that the link works behind a proxy that adds a prefix.
    return tag("a.reason", condition["reason"], href=condition["runbook"], title="Open its runbook")


def _step(step: StepStatus) -> Markup:
    if not (command := step.get("command")):
        return tag("li", tag("p", f"{step['text']}."))
    copy = tag("button", "Copy", type="button", **{"aria-live": "polite"})
    return tag("li", tag("p", f"{step['text']}:"), tag("div.command", tag("code", command), copy))


def condition_block(condition: ConditionStatus, holder: GpuStatus | InstanceStatus | None, status: Status) -> Markup:
    """Renders a condition with its steps. `holder` is the device that has the condition, or None for the node."""
    traits = [condition["effect"], "" if condition["action"] == "none" else condition["action"]]
    return tag(
        f"div.condition.{condition['effect']}",
        tag("p.title", "" if holder else "Whole node: ", _runbook_link(condition)),
        tag("p.faint", joined(" · ", traits), " · since ", moment_and_age(condition["since"], status)),
        tag("p.message", condition["message"]),
        tag("ol.steps", *map(_step, condition["steps"])),
        id=f"{_anchor(holder)}-{condition['reason']}",
    )


def _cause_links(causes: list[LeadingCondition], device: GpuStatus | InstanceStatus) -> Iterator[Markup]:
    """Yields the name of each cause. A cause that is shown elsewhere on the page becomes a link to that place."""
    for condition, holder in causes:
        reason = condition["reason"]
        if holder is device:
            yield tag("span", reason, key=reason)
        else:
            text = f"{reason} on {'its GPU' if holder else 'the whole node'}"
            yield tag("a", text, href=f"#{_anchor(holder)}-{reason}", key=reason)


def _verdict(device: GpuStatus | InstanceStatus, causes: list[LeadingCondition]) -> Markup:
    why = joined(", ", list(_cause_links(causes, device))) or ("no answer yet" if device["state"] == "unknown" else "")
    return tag("p.verdict", tag("strong", usability.words(device)), why and ": ", why)


def _facts(pairs: Iterable[tuple[str, str]]) -> Markup:
    return tag("dl", *(tag("div", tag("dt", name), tag("dd", value), key=name) for name, value in pairs if value))


def _usage_facts(device: DeviceStatus, status: Status) -> list[tuple[str, str]]:
    return [
        ("Last probe", phrases.probe(device)),
        ("Qualify", phrases.qualified(device, status)),
        ("Used by", phrases.users(device)),
    ]


def _instance(place: int, instance: InstanceStatus, gpu: GpuStatus, status: Status) -> Markup:
    facts = [("Proof", phrases.proof(instance, status)), ("Memory", phrases.memory(instance))]
    return tag(
        f"div.instance.{instance['state']}",
        tag("h4", f"MIG {place}: {instance['profile']}", _badge(instance["state"])),
        tag("p.faint", instance["mig_uuid"]),
        _verdict(instance, usability.causes(status, gpu, instance)),
        *(condition_block(condition, instance, status) for condition in instance["conditions"]),
        _facts([*facts, *_usage_facts(instance, status)]),
        id=_anchor(instance),
    )


def card(gpu: GpuStatus, status: Status) -> Markup:
    telemetry, instances = gpu["telemetry"], gpu["mig_instances"]
    readings = [(name, form.format(telemetry[key])) for name, key, form in _READINGS if key in telemetry]
    facts = [("Proof", phrases.gpu_proof(gpu, status)), ("Mode", phrases.mode(gpu)), ("Memory", phrases.memory(gpu))]
    return tag(
        f"article.gpu.{gpu['state']}",
        tag("h3", phrases.gpu_name(gpu), _badge(gpu["state"])),
        tag("p.faint", joined(" · ", [gpu["name"], gpu["pci_bus_id"]]), title=gpu["uuid"]),
        _verdict(gpu, usability.causes(status, gpu)),
        *(condition_block(condition, gpu, status) for condition in gpu["conditions"]),
        _facts([*facts, *readings, *([] if instances else _usage_facts(gpu, status))]),
        *(_instance(place, instance, gpu, status) for place, instance in enumerate(instances)),
        id=_anchor(gpu),
    )


class _Problem(NamedTuple):
    """A row in the list of problems. Devices with the same problem share a row, so that the list stays short."""

    state: str
    available: bool | None
    words: str
    kind: str  # the text before the names, such as "GPU "
    names: list[Markup]
    causes: list[LeadingCondition]


def _find_problems(status: Status) -> Iterator[_Problem]:
    """Yields a problem for each GPU that is not ready, and for node and MIG problems that no GPU's row shows."""
    for condition in status["conditions"]:
        shown_by_gpus = status["gpus"] and not REASONS[condition["reason"]].spares_gpus
        if (effect := condition["effect"]) != "notice" and not shown_by_gpus:
            name = tag("a", "Node", href=f"#node-{condition['reason']}")
            yield _Problem(
                effect, effect == "degraded", effect.capitalize(), "", [name], [LeadingCondition(condition, None)]
            )
    for gpu in status["gpus"]:
        if gpu["state"] != "ready":
            name = tag("a", gpu_label(gpu), href=f"#{_anchor(gpu)}", key=_anchor(gpu))
            causes = usability.causes(status, gpu)
            yield _Problem(gpu["state"], gpu["available"], usability.words(gpu), "GPU ", [name], causes)
        for place, mig in enumerate(gpu["mig_instances"]):
            if gpu["available"] and not mig["available"]:  # An unavailable GPU's row covers its instances.
                name = tag("a", str(place), href=f"#{_anchor(mig)}", key=_anchor(mig))
                kind, causes = f"{phrases.gpu_name(gpu)} MIG ", usability.causes(status, gpu, mig)
                yield _Problem(mig["state"], mig["available"], usability.words(mig), kind, [name], causes)


def _reasons(problem: _Problem) -> dict[str, LeadingCondition]:
    return {cause.condition["reason"]: cause for cause in problem.causes}


def _problem_row(problem: _Problem, key: str) -> Markup:
    reasons = [
        tag("span", _runbook_link(condition), "" if holder else " (whole node)", key=reason)
        for reason, (condition, holder) in _reasons(problem).items()
    ]
    conditions = [cause.condition for cause in problem.causes]
    worst = next((found for found in conditions if found["effect"] == problem.state), None)
    messages = {found["message"] for found in conditions if worst and found["reason"] == worst["reason"]}
    gist = worst and (worst["message"] if len(messages) == 1 else REASONS[worst["reason"]].meaning)
    return tag(
        f"li.problem.{problem.state}",
        tag("span.names", problem.kind, joined(", ", problem.names)),
        " ",
        tag("span.what", tag("strong", problem.words), reasons and ": ", joined(", ", reasons)),
        " ",
        tag("span.gist", gist),
        key=key,
    )


def problems(status: Status) -> Markup:
    """Renders the list of problems, worst first."""
    rows: dict[str, _Problem] = {}
    for problem in _find_problems(status):
        row = rows.setdefault(" ".join([problem.kind, problem.words, *_reasons(problem)]), problem)
        if row is not problem:
            row.names.extend(problem.names)
            row.causes.extend(problem.causes)

    def rank(key: str) -> tuple[int, int]:
        return usability.rank(rows[key].state, rows[key].available, [cause.condition for cause in rows[key].causes])

    return tag("ul.problems", *(_problem_row(rows[key], key) for key in sorted(rows, key=rank)))
