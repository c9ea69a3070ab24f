"""Writes the reference pages and the example config file from the catalogues. Run it with `make generate`."""

from __future__ import annotations

import importlib
import json
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import TypeAdapter

from gpu_health.config.loading import SETTINGS
from gpu_health.model.kernel_causes import KERNEL_CAUSES
from gpu_health.model.readings import READINGS, Call, Field, Number, Source, scheduled
from gpu_health.model.reasons import REASONS
from gpu_health.model.status import Status
from gpu_health.model.verdicts import Step
from gpu_health.model.xids import XIDS
from gpu_health.outputs import catalogue, dcgm
from gpu_health.verdict.cuda_causes import CUDA_CAUSES, Where

ROOT = Path(__file__).resolve().parents[2]
NOTICE = "<!-- Made by tools/docs/generate.py. Change its source, then run `make generate`. -->"

# The example config file shows these values for settings that have no default.
EXAMPLES = {
    "web.config.file": "/etc/gpu-health-exporter/web-config.yml",
    "xid.severity": "{109: critical}",
    "condition.effect": "{compute_prohibited: notice}",
    "condition.action": "{ecc_uncorrectable: investigate}",
    "expect.gpus": "8",
    "expect.nvlinks": "18",
    "expect.compute-mode": "default",
    "expect.mig": "disabled",
    "owners.pod-resources": "/var/lib/kubelet/pod-resources/kubelet.sock",
    "owners.container-logs": "/var/log/containers",
    "owners.job-mapping-dir": "/var/run/gpu-jobs",
    "state.dir": "/var/lib/gpu-health-exporter",
}

UNITS: dict[str, dict[str, float]] = {
    "size": {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10},
    "time": {"day": 86400, "hour": 3600, "minute": 60, "s": 1, "ms": 0.001},
}
SPELLINGS = {
    "a duration": "`500ms`, `5s`, `2m`, `1h30m`, `1d`, or plain seconds",
    "a switch": "`--probe.in-use`, `--no-probe.in-use`; or `true`, `false`, `yes`, `no`, `on`, `off`",
    "a value that ends in `...`": "repeat the flag; commas in a variable; a list or a mapping in the file",
    "a key in the file": "the flag without its `--`: nested or dotted, with `-` or `_`, in any letter case",
    "a path in the file": "if relative, from the file's own folder",
    "the file": "UTF-8; a BOM, CRLF, tabs and empty sections are accepted",
}
WHERE: dict[Where, str] = {
    "wsl": "WSL2",
    "guest": "virtual machine",
    "vgpu": "vGPU",
    "container": "container",
    "confidential": "confidential GPU",
    "rack_scale": "rack-scale system",
    "unified_memory": "unified memory",
    "nvswitch": "NVSwitch board",
    "no_nvswitch": "no NVSwitch",
    "others_registered": "other GPUs are on the fabric",
    "compat_library": "libcuda from a compat folder",
    "cuinit": "in `cuInit`",
    "after_cuinit": "after `cuInit`",
}
ADAPTATIONS = {
    "Several conditions hold": "The strongest remedy replaces the weaker ones: a reset, a bus reset, a reboot, "
    "a power cycle, a replacement. A reboot is still shown with a replacement, and "
    "each condition keeps its own action.",
    "`expect.*` is set": "Every fix leads to the expected compute mode and MIG mode.",
    "A virtual machine": "If a reset fails, the fix is a reboot. A power cycle is a stop and start. "
    "Work on the hardware goes to the provider.",
    "A vGPU": "A reset is a reboot.",
    "WSL2": "A reset or reboot is a restart of Windows.",
    "The exporter's own image": "Each step says whether it runs in the container or on the host.",
}


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    head = list(headings)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows))


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def source_name(source: Source) -> str:
    if isinstance(source, Call | Number):
        return source.function.removeprefix("nvmlDevice") if source.function.startswith("nvml") else ""
    return f"{'field' if isinstance(source, Field) else 'GPM'} {source.name}"


def metrics() -> Iterator[str]:
    yield "# Metrics"
    yield (
        "A series about a GPU carries `gpu` (NVML's index), `uuid` and `pci_bus_id`, each empty where it can't be "
        "known. Once known, these labels are kept until the next boot, so "
        "no label changes during a fault. A series about a MIG "
        "instance adds `mig_uuid`. Probe and allocation series also have `mig_uuid` while MIG is on."
    )
    yield (
        "Units are base units, and names that end in `_total` are counters. An unsupported or stale reading is "
        "absent, never zero. A reading is stale after `poll.interval` plus `poll.timeout`. Empty owner labels are "
        "left out, and `user` and `process` need `--owners.names`. "
        "dcgm-exporter's names are in [their own table](dcgm.md)."
    )
    scraped = dict.fromkeys(row.metric for row in scheduled("scraped") if row.metric in catalogue.FAMILIES)
    seldom = dict.fromkeys(row.metric for row in scheduled("occasional", "slow") if row.metric in catalogue.FAMILIES)
    yield f"These metrics are read in the last poll before a scrape, and at least every sixth poll: {code(scraped)}."
    yield (
        f"These metrics are read at every sixth poll: {code(seldom)}. All other metrics are read at every poll. "
        "[When readings are taken](../architecture.md#when-readings-are-taken) has the exceptions."
    )
    for title, families in catalogue.SECTIONS.items():
        yield f"## {title}"
        rows = [[f"`{each.name}`", code(each.labels), each.help] for each in families]
        if families is catalogue.TELEMETRY:
            for row, family in zip(rows, families, strict=True):
                sources = (source_name(one) for each in READINGS if each.metric == family.name for one in each.sources)
                row.append(", ".join(dict.fromkeys(filter(None, sources))) or "several calls")
        yield table(["Metric", "Labels", "Meaning", "From NVML"][: len(rows[0])], rows)


def reasons() -> Iterator[str]:
    yield "# Reasons"
    yield "Each name links to its runbook. [The verdict](../verdict.md) says how effects add up to a state."
    sections = {"Of a GPU": ("gpu", "both"), "Of the node": ("node", "both"), "Only from `doctor`": ("doctor",)}
    for title, scopes in sections.items():
        yield f"## {title}"
        yield table(
            ("Reason", "Effect", "Usual action", "It is reported when"),
            (
                (f"[`{name}`](../runbooks/{name}.md)", each.effect, each.action, each.meaning)
                for name, each in REASONS.items()
                if each.scope in scopes
            ),
        )


def fix(steps: Iterable[Step], last: str = "") -> str:
    """Returns the steps of a fix as text for a table cell."""
    sentences = [f"{step.text} (`{step.command}`)." if step.command else f"{step.text}." for step in steps]
    text = " ".join([*sentences, last]).strip()
    return text.replace("|", "\\|").replace("{detail}", "N")


def causes() -> Iterator[str]:
    yield "# Causes"
    yield (
        "A condition's message names the cause if one of these tables lists it. Otherwise the message says that the "
        "cause is not known, and gives a command for finding it. The action is `configure` if the card is fine "
        "and something only needs setting up."
    )
    yield "## Kernel log"
    yield (
        "These causes explain `driver_not_loaded`, a `gpu_lost` that failed to start, and some failures of `cuInit`. "
        "The exporter needs the kernel log to find them, and ignores lines from before a GPU last worked. "
        "A card that another driver holds is recognised from the PCI bus alone. N stands for a version in the line."
    )
    rows = (
        (
            row.says.replace("{detail}", "N"),
            row.action,
            fix(row.steps, "Power-cycle the node." * (row.action == "reboot")),
        )
        for row in KERNEL_CAUSES.values()
    )
    yield table(("Cause", "Action", "Fix on bare metal"), rows)
    yield "## CUDA errors"
    yield (
        "The first row that matches is used. Some errors, such as 999, can be caused by a faulty GPU. If a GPU is "
        "lost, awaits a reset or never started, the message for such an error names that GPU instead."
    )
    errors = (
        (
            ", ".join(map(str, row.codes)),
            ", ".join(WHERE[where] for where in row.where),
            row.says,
            row.action,
            fix(row.steps, "Reset the GPU." * row.reset),
        )
        for row in CUDA_CAUSES
    )
    yield table(("Error", "Where", "Cause", "Action", "Fix"), errors)
    yield "## How a fix is adapted"
    yield table(("Where", "What changes"), ADAPTATIONS.items())


def settings() -> Iterator[str]:
    yield "# Settings"
    yield (
        "A flag overrides its variable, and the variable overrides the file. "
        "[Configuration](../configuration.md) has an example."
    )
    yield table(
        ("Flag", "Variable", "Default", "Meaning"),
        (
            (
                f"`--{each.flag}{each.kind and ' ' + each.kind}`",
                f"`{each.variable}`",
                f"`{each.default}`" if each.default else "" if each.kind else "off",
                each.help,
            )
            for each in SETTINGS.values()
        ),
    )
    yield "## How to write them"
    yield table(("Kind", "Written as"), SPELLINGS.items())


def in_units(value: float, units: dict[str, float]) -> str:
    """Formats the value in the largest unit that gives a whole number."""
    unit = next(unit for unit, size in units.items() if value >= size and round(value / size, 6).is_integer())
    number = round(value / units[unit])
    return f"{number} {unit}{'s' * (number > 1 and unit in ('day', 'hour', 'minute'))}"


def limits() -> Iterator[str]:
    """Fills in the template of the page of limits, where {module.CONSTANT:format} stands for a constant of the code."""

    def constant(match: re.Match[str]) -> str:
        value, kind = getattr(importlib.import_module(f"gpu_health.{match[1]}"), match[2]), match[3] or ""
        return in_units(value, UNITS[kind]) if kind in UNITS else format(value, kind)

    template = (ROOT / "docs/reference/limits.md.in").read_text(encoding="utf-8")
    yield re.sub(r"\{([\w.]+)\.(\w+)(?::([^}]+))?\}", constant, template).strip()


def xids() -> Iterator[str]:
    yield "# Xids"
    yield (
        "The codes are those of NVIDIA's Xid Catalog of October 2025, as transcribed in gpud, with 16, 108 and those "
        "from 173 on from NVIDIA's open kernel modules. The advice follows the catalog wherever it gives any, and "
        "otherwise what the driver does. "
        "Summaries and severities are model-labelled, not NVIDIA's: an Xid is critical where the advice is a "
        "reset or a reboot. An Xid that isn't listed is a warning."
    )
    yield (
        "Blame says who is at fault when a job fails with the Xid: the `hardware`, the `program`, `either` of them, "
        "or `none` for an Xid that ends no job by itself. `doctor`, `history` and `explain` all use this column. "
        "A few Xids are critical when their kernel record says so, and then the hardware is to blame. "
        "`--xid.severity` overrides both the table and the record. If it changes a severity, the blame follows: "
        "`hardware` for critical, `either` for warning, `program` for application and `none` for info."
    )
    rows = (
        (
            xid,
            each.severity,
            each.blame,
            each.advice.replace("_", " "),
            each.description + (f". It is critical if its kernel record {each.grade.words}" if each.grade else ""),
        )
        for xid, each in XIDS.items()
    )
    yield table(("Xid", "Severity", "Blame", "Advice", "Meaning"), rows)


def classic_names() -> Iterator[str]:
    yield "# dcgm-exporter's names"
    yield "Served with `--compat.dcgm`. [Moving from dcgm-exporter](../dcgm.md) says what differs."
    labels = {row.key: f'{row.metric}{{{row.label[0]}="{row.label[1]}"}}' for row in READINGS if row.label}
    nearest = {
        "gpm_pcie_transmit": "gpu_pcie_transmit_bytes_per_second",
        "gpm_pcie_receive": "gpu_pcie_receive_bytes_per_second",
        "nvlink_bytes_per_second": "rate(gpu_nvlink_transmit_bytes_total[1m]) + "
        "rate(gpu_nvlink_receive_bytes_total[1m])",
    }
    names = labels | nearest
    rows = ((f"`{each.name}`", each.unit, f"`{names.get(each.reading, each.reading)}`") for each in dcgm.CLASSIC)
    yield table(("Classic name", "Its unit", "This exporter's name, in base units"), rows)


def example_config() -> Iterator[str]:
    yield (
        "## Settings of gpu-health-exporter. Remove the # from a line to use it. Flags and GPU_HEALTH_* variables\n"
        "## override this file. Check the file with: gpu-health-exporter --config.check --config.file=config.yml"
    )
    for each in SETTINGS.values():
        value = EXAMPLES.get(each.flag) or str(each.default or "false")
        help = each.help + (" The value below is an example." if each.flag in EXAMPLES else "")
        comment = textwrap.fill(help, 110, initial_indent="## ", subsequent_indent="## ", break_on_hyphens=False)
        yield f"{comment}\n# {each.flag}: {repr(value) if value.startswith(':') else value}"


def status_schema() -> str:
    schema = TypeAdapter(Status).json_schema()
    # A later release may add reasons, so the schema lists the current reasons only as examples.
    reason = schema["$defs"]["ConditionStatus"]["properties"]["reason"]
    reason["examples"] = reason.pop("enum")
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}, indent=2)


def files() -> dict[Path, str]:
    """Returns the text of every generated file, keyed by its path."""
    pages = {
        "metrics": metrics,
        "reasons": reasons,
        "causes": causes,
        "settings": settings,
        "limits": limits,
        "xids": xids,
        "dcgm": classic_names,
    }
    made = {ROOT / f"docs/reference/{name}.md": [NOTICE, *page()] for name, page in pages.items()}
    made[ROOT / "examples/config.yml"] = list(example_config())
    made[ROOT / "docs/reference/status.schema.json"] = [status_schema()]
    return {path: "\n\n".join(parts) + "\n" for path, parts in made.items()}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
