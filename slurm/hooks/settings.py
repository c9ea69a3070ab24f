"""The hooks' own settings file. Slurm passes them no variables of the site's, and no arguments."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FOLDER = Path("/etc/gpu-health-exporter")
NUMBERINGS = ("either", "device-files", "pci")
_GPU_NAME = re.compile(r"/dev/nvidia\d+|[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


class BadSetting(Exception):
    pass


def _packaged_flags() -> tuple[str, ...]:
    config = FOLDER / "config.yml"
    return (f"--config.file={config}",) if config.exists() else ()


@dataclass(frozen=True)
class Settings:
    path: str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    slurm_conf: str = ""
    exporter: tuple[str, ...] = ("gpu-health-exporter",)
    url: str = "http://127.0.0.1:9723"
    url_flags: tuple[str, ...] = ()
    daemon_flags: tuple[str, ...] = field(default_factory=_packaged_flags)
    fail_on: tuple[str, ...] = ()
    numbering: tuple[str, ...] = ("either",)
    resume: bool = True
    boot_grace: float = 300.0
    check_timeout: float = 45.0  # past poll.timeout, so that a hung driver is named; Slurm allows 60 s
    prolog_timeout: float = 7.0  # with the pause, within BatchStartTimeout's default of 10 s
    probe_pause: float = 60.0
    leftover_wait: float = 60.0
    accept_demo: bool = False


def load(file: Path | None) -> Settings:
    usual = FOLDER / "slurm-hooks.conf"
    if not file and not usual.exists():
        return Settings()
    file = file or usual
    try:
        lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise BadSetting(f"{file}: {error.strerror}") from None
    given = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith("#"):
            key, _, text = line.partition("=")
            name = key.strip().replace("-", "_")
            try:
                given[name] = _parse(name, shlex.split(text, comments=True))
            except ValueError as error:
                raise BadSetting(f"{file}:{number}: {key.strip()}: {error}") from None
    return Settings(**given)


def _parse(name: str, words: list[str]) -> Any:
    default, text = vars(Settings()).get(name), " ".join(words)
    if default is None:
        raise ValueError("not a setting")
    if isinstance(default, bool):
        if text not in ("yes", "no"):
            raise ValueError("expected yes or no")
        return text == "yes"
    if isinstance(default, float):
        if not re.fullmatch(r"\d{1,10}(\.\d+)?", text):
            raise ValueError("expected a number of seconds")
        return float(text)
    if name in ("exporter", "numbering", "path") and not words:
        raise ValueError("expected a value")
    if name == "numbering" and text not in NUMBERINGS and not all(map(_GPU_NAME.fullmatch, words)):
        raise ValueError(f"expected {', '.join(NUMBERINGS)}, or a list of device files or PCI addresses")
    return tuple(words) if isinstance(default, tuple) else text
