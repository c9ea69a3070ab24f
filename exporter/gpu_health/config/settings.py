"""Defines every setting in one model. The flags, variables, config file keys and docs are generated from it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from gpu_health.common.text import suggestion
from gpu_health.config.values import (
    SYSTEM_STATE_FOLDER,
    Address,
    default_state_folder,
    parse_address,
    parse_duration,
    parse_size,
)
from gpu_health.model.facts import MAX_GPUS, ComputeMode, Severity
from gpu_health.model.policy import Policy
from gpu_health.model.reasons import REASONS, Action, Effect

SHORTEST_PERIOD = 0.01


def _scalar(value: object) -> str:
    if isinstance(value, list | dict):
        raise ValueError("expected a single value")
    return str(value).strip()


def _items(value: object) -> list[str]:
    """Returns the items of a list, of a repeated flag, or of one text with commas or spaces."""
    texts = map(_scalar, value if isinstance(value, list) else [value])
    return [item for text in texts for item in re.split(r"[,\s]+", re.sub(r"\s*=\s*", "=", text)) if item]


def _pairs(value: object) -> dict[str, str]:
    """Returns the pairs of a YAML mapping, or of items in the form NAME=VALUE."""
    if isinstance(value, dict):
        return {_word(key): _word(each) for key, each in value.items()}
    if isinstance(value, list) and any(isinstance(each, dict) for each in value):
        return {key: each for item in value for key, each in _pairs(item).items()}
    pairs = [item.partition("=") for item in _items(value)]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("expected NAME=VALUE")
    return {_word(key): _word(each) for key, _, each in pairs}


def _word(value: object) -> str:
    """Normalises a keyword: lower case, with _ in place of -."""
    return _scalar(value).lower().replace("-", "_")


def _word_with_synonyms(**synonyms: str) -> Callable[[object], str]:
    """Returns a function that normalises a keyword and replaces these synonyms."""
    return lambda value: synonyms.get(_word(value), _word(value))


def _period(seconds: float) -> float:
    if seconds < SHORTEST_PERIOD:
        raise ValueError("expected at least 10ms")
    return seconds


def _addresses(value: object) -> tuple[Address, ...]:
    return tuple(dict.fromkeys(parse_address(each) for each in _items(value) or [""]))


def _path(value: object) -> Path:
    if not (text := _scalar(value)) or "\0" in text:
        raise ValueError("expected a path")
    return Path(text).expanduser().absolute() if text.startswith("~/") else Path(text).absolute()


def _reason(name: str) -> str:
    if name not in REASONS:
        raise ValueError(f"{name!r} is not a reason{suggestion(name, REASONS)}")
    return name


Duration = Annotated[float, PlainValidator(lambda value: parse_duration(_scalar(value)))]
Period = Annotated[Duration, AfterValidator(_period)]
PeriodOrOff = Annotated[Duration, AfterValidator(lambda seconds: seconds and _period(seconds))]
Size = Annotated[int, PlainValidator(lambda value: parse_size(_scalar(value)))]
File = Annotated[Path, PlainValidator(_path)]
Switch = Annotated[bool, BeforeValidator(_word)]
Word = BeforeValidator(_word)
LevelWord = BeforeValidator(_word_with_synonyms(warning="warn"))
ModeWord = BeforeValidator(_word_with_synonyms(exclusive="exclusive_process"))
MigWord = BeforeValidator(_word_with_synonyms(on="enabled", true="enabled", off="disabled", false="disabled"))
ByXid = Annotated[dict[Annotated[int, Field(ge=0)], Severity], BeforeValidator(_pairs)]
KnownReason = Annotated[str, AfterValidator(_reason)]
EffectByReason = Annotated[dict[KnownReason, Effect], BeforeValidator(_pairs)]
ActionByReason = Annotated[dict[KnownReason, Action], BeforeValidator(_pairs)]


def _setting(flag: str, default: Any, kind: str, help: str) -> Any:
    """Declares a setting.

    `kind` is how the help shows the value: it is empty for a switch, and ends in "..." if the flag may be repeated.
    """
    return Field(default, title=flag, description=help, examples=[kind], validate_default=default is not None)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    # fmt: off
    web_listen_address: Annotated[tuple[Address, ...], PlainValidator(_addresses)] = _setting(
        "web.listen-address", ":9723", "HOST:PORT...", "Where to serve HTTP. With no host, listen on all addresses.")
    web_config_file: File | None = _setting(
        "web.config.file", None, "FILE",
        "The file that sets up TLS and logins, in the Prometheus exporter toolkit's format.")
    poll_interval: Period = _setting(
        "poll.interval", "5s", "DURATION", "Time between NVML polls.")
    poll_timeout: Period = _setting(
        "poll.timeout", "30s", "DURATION",
        "The driver counts as hung if an NVML call takes longer than this. "
        "A reading is stale after this time plus the poll interval.")
    probe_interval: PeriodOrOff = _setting(
        "probe.interval", "5m", "DURATION", "Time between a GPU's CUDA probes; 0 turns probes off.")
    probe_timeout: Period = _setting(
        "probe.timeout", "30s", "DURATION", "A probe fails if it takes longer than this.")
    probe_settle: Duration = _setting(
        "probe.settle", "60s", "DURATION",
        "How long a probe waits to create a context after a process leaves the GPU or a mode changes.")
    probe_exclusive: Switch = _setting(
        "probe.exclusive", False, "",
        "Let probes create contexts on idle exclusive-mode GPUs too. A job that starts during a probe may fail.")
    probe_in_use: Switch = _setting(
        "probe.in-use", False, "", "Let probes create contexts on GPUs that are in use too, if 2 GiB are free.")
    fault_hold: Duration = _setting(
        "fault.hold", "10m", "DURATION", "How long a fault stays, at least, after its last error.")
    xid_severity: ByXid = _setting(
        "xid.severity", {}, "XID=SEVERITY...", "Override an Xid's severity: critical, warning, application or info.")
    condition_effect: EffectByReason = _setting(
        "condition.effect", {}, "REASON=EFFECT...",
        "Override a reason's effect: unavailable, unknown, degraded, busy or notice.")
    condition_action: ActionByReason = _setting(
        "condition.action", {}, "REASON=ACTION...",
        "Override a reason's action: none, configure, investigate, reset, reboot or replace. "
        "The last three make a GPU unfit for jobs.")
    expect_gpus: Annotated[int, Field(ge=0, le=MAX_GPUS)] | None = _setting(
        "expect.gpus", None, "COUNT",
        "How many GPUs the node should have. Once that many are found, other GPUs on the PCI bus are ignored.")
    expect_nvlinks: Annotated[int, Field(ge=0, le=255)] | None = _setting(
        "expect.nvlinks", None, "COUNT", "How many NVLinks each GPU should have active.")
    expect_compute_mode: Annotated[ComputeMode, ModeWord] | None = _setting(
        "expect.compute-mode", None, "MODE",
        "The compute mode that GPUs should have: default, exclusive_process or prohibited.")
    expect_mig: Annotated[Literal["enabled", "disabled"], MigWord] | None = _setting(
        "expect.mig", None, "MODE", "The MIG mode that GPUs should have: enabled or disabled.")
    owners_names: Switch = _setting(
        "owners.names", False, "", "Serve user and process names over HTTP too.")
    owners_hide: Switch = _setting(
        "owners.hide", False, "",
        "Serve no job id, pod or pid over HTTP, for a site that hides users' jobs from each other.")
    owners_pod_resources: File | None = _setting(
        "owners.pod-resources", None, "SOCKET",
        "The kubelet's pod-resources socket, which says which pod was given which GPU. Needs the kubernetes extra.")
    owners_container_logs: File | None = _setting(
        "owners.container-logs", None, "FOLDER",
        "The kubelet's folder of links to container logs, used to find each process's pod name. No log is read.")
    owners_job_mapping_dir: File | None = _setting(
        "owners.job-mapping-dir", None, "FOLDER",
        "dcgm-exporter's job-mapping folder, which has a file for each GPU, with one job on each line.")
    compat_dcgm: Switch = _setting(
        "compat.dcgm", False, "", "Also serve dcgm-exporter's classic names and labels.")
    kmsg_path: File = _setting(
        "kmsg.path", "/dev/kmsg", "FILE", "The kernel log, or a plain file of its records, read like tail -f.")
    path_procfs: File = _setting(
        "path.procfs", "/proc", "FOLDER", "The host's procfs.")
    path_sysfs: File = _setting(
        "path.sysfs", "/sys", "FOLDER", "The host's sysfs.")
    state_dir: File | None = _setting(
        "state.dir", None, "FOLDER",
        "The folder for the state file, the history, pauses and the control socket. The default is $STATE_DIRECTORY, "
        "or else /var/lib/gpu-health-exporter if it exists, or else the user's state folder.")
    history_max_age: Period = _setting(
        "history.max-age", "90d", "DURATION",
        "How long the history keeps an entry. Time while the daemon is stopped does not count.")
    history_max_size: Size = _setting(
        "history.max-size", "50MiB", "SIZE", "How large the history may grow before its oldest entries are dropped.")
    log_level: Annotated[Literal["debug", "info", "warn", "error"], LevelWord] = _setting(
        "log.level", "info", "LEVEL", "The lowest level to log: debug, info, warn or error.")
    log_format: Annotated[Literal["logfmt", "json"], Word] = _setting(
        "log.format", "logfmt", "FORMAT", "The format of the log: logfmt or json.")
    demo: Switch = _setting(
        "demo", False, "", "Run on eight simulated GPUs that show typical failures. The real driver is not used.")
    # fmt: on

    @property
    def state_path(self) -> Path:
        return self.state_dir or default_state_folder()

    @property
    def is_demo_without_folder(self) -> bool:
        """Says whether this is a demo with no --state.dir.

        Such a demo must not use the default state folder, which belongs to a real daemon.
        """
        return self.demo and not self.state_dir

    def policy(self) -> Policy:
        """Returns the settings that the verdict's rules need."""
        given = {field.name: getattr(self, field.name) for field in fields(Policy) if hasattr(self, field.name)}
        usual = self.state_path == SYSTEM_STATE_FOLDER
        return Policy(**given, state_flag="" if usual else f" --state.dir={shlex.quote(str(self.state_path))}")
