"""Writes the reference pages and the example config file from the catalogues. Run it with `make generate`."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import TypeAdapter

from gpu_health.config.loading import SETTINGS
from gpu_health.model.kernel_causes import KERNEL_CAUSES
from gpu_health.model.readings import READINGS, Call, Field, Number, Source
from gpu_health.model.reasons import REASONS
from gpu_health.model.status import Status
from gpu_health.model.verdicts import Step
from gpu_health.outputs import catalogue, dcgm
from gpu_health.verdict.cuda_causes import CUDA_CAUSES, Where
from gpu_health.verdict.xids import XIDS

ROOT = Path(__file__).resolve().parents[1]
NOTICE = "<!-- Made by docs/generate.py. Change the catalogue, then run `make generate`. -->"

# For settings that have no default to show.
EXAMPLES = {
    "web.config.file": "/etc/gpu-health-exporter/web-config.yml",
    "xid.severity": "{109: critical}",
    "condition.effect": "{compute_prohibited: notice}",
    "expect.gpus": "8",
    "expect.nvlinks": "18",
    "expect.compute-mode": "default",
    "expect.mig": "disabled",
    "owners.pod-resources": "/var/lib/kubelet/pod-resources/kubelet.sock",
    "owners.container-logs": "/var/log/containers",
    "owners.job-mapping-dir": "/var/run/gpu-jobs",
    "state.dir": "/var/lib/gpu-health-exporter",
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
    "a power cycle, a replacement. A reboot stays beside a replacement, and each condition keeps its own action.",
    "`expect.*` is set": "Every fix leads to the expected compute mode and MIG mode.",
    "A virtual machine": "A reset falls back on a reboot, and a power cycle is a stop and start. "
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
        "known. Once learnt, they stay for the boot, so no label changes during a fault. A series about a MIG "
        "instance adds `mig_uuid`; so do probe and allocation series while MIG is on."
    )
    yield (
        "Units are base units, and names that end in `_total` are counters. What is unsupported or stale is absent, "
        "never zero. A reading is stale after `poll.interval` plus `poll.timeout`. Empty owner labels are left out, "
        "and `user` and `process` need `--owners.names`. dcgm-exporter's names are in [their own table](dcgm.md)."
    )
    seldom = dict.fromkeys(row.metric for row in READINGS if row.schedule in ("occasional", "slow"))
    yield f"These are read at every sixth poll, and always before they would go stale: {code(seldom)}."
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
            ("Reason", "Effect", "Usual action", "It holds when"),
            (
                (f"[`{name}`](../runbooks/{name}.md)", each.effect, each.action, each.meaning)
                for name, each in REASONS.items()
                if each.scope in scopes
            ),
        )


def fix(steps: Iterable[Step], last: str = "") -> str:
    sentences = [f"{text} (`{command}`)." if command else f"{text}." for text, command in steps]
    text = " ".join([*sentences, last]).strip().replace("{pause}", "sudo gpu-health-exporter pause")
    return text.replace("|", "\\|").replace("{detail}", "N")


def causes() -> Iterator[str]:
    yield "# Causes"
    yield (
        "A condition's message names the cause where one of these tables has it. Otherwise it says that the cause "
        "is not known, and gives the command that would find it. `configure` is the action wherever the card is fine "
        "and something only needs setting up."
    )
    yield "## Kernel log"
    yield (
        "These explain `driver_not_loaded`, a `gpu_lost` that never came up, and some failures of `cuInit`. "
        "They need the kernel log, and a line from before a GPU last worked doesn't count. "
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
        "The first row that fits is used. For an error that a sick GPU can cause, such as 999, a GPU that is lost, "
        "awaits a reset or never started is named instead."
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
        "The config file's key is the flag without its `--`. A flag whose value ends in `...` may be repeated. "
        "[Configuration](../configuration.md) has the rules."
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


def xids() -> Iterator[str]:
    yield "# Xids"
    yield (
        "The codes are those of NVIDIA's Xid Catalog of October 2025, as transcribed in gpud, and 173 from NVIDIA's "
        "open kernel modules. The advice follows the catalog wherever it gives any. "
        "Summaries and severities are model-labelled, not NVIDIA's: an Xid is critical where the advice is a "
        "reset or a reboot. An Xid that isn't listed is a warning, and 144 to 150 are critical when their record "
        "says `Fatal`. Change any with `--xid.severity`; 109 is the likeliest false alarm."
    )
    rows = ((xid, each.severity, each.advice.replace("_", " "), each.summary) for xid, each in XIDS.items())
    yield table(("Xid", "Severity", "Advice", "Meaning"), rows)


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
    rows = ((f"`{each.name}`", each.unit, f"`{(labels | nearest).get(each.ours, each.ours)}`") for each in dcgm.CLASSIC)
    yield table(("Classic name", "Its unit", "Ours, in base units"), rows)


def example_config() -> Iterator[str]:
    yield (
        "## Settings of gpu-health-exporter. Take the # off a line to set it. Flags and GPU_HEALTH_* variables win\n"
        "## over this file. Check it with: gpu-health-exporter --config.check --config.file=config.yml"
    )
    for each in SETTINGS.values():
        value = EXAMPLES.get(each.flag) or str(each.default or "false")
        help = each.help + (" The value below is an example." if each.flag in EXAMPLES else "")
        comment = textwrap.fill(help, 110, initial_indent="## ", subsequent_indent="## ", break_on_hyphens=False)
        yield f"{comment}\n# {each.flag}: {repr(value) if value.startswith(':') else value}"


def status_schema() -> str:
    schema = TypeAdapter(Status).json_schema()
    # A later release may add reasons, so the schema names today's only as examples.
    reason = schema["$defs"]["ConditionStatus"]["properties"]["reason"]
    reason["examples"] = reason.pop("enum")
    return json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}, indent=2)


def files() -> dict[Path, str]:
    pages = {
        "metrics": metrics,
        "reasons": reasons,
        "causes": causes,
        "settings": settings,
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
