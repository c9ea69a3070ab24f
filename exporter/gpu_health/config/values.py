"""Parses durations, sizes and addresses as people type them, and finds the default state folder.

Each parser raises ValueError with a message that says what was expected.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_NUMBER = r"(?:[0-9]{1,12}(?:\.[0-9]{0,12})?|\.[0-9]{1,12})"
_PART = re.compile(rf"({_NUMBER}) *(ms|s|m|h|d) *")
_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|([\w.-]{0,253})):([0-9]{1,5})", re.ASCII)
LONGEST_DURATION = 365 * 86400
SYSTEM_STATE_FOLDER = Path("/var/lib/gpu-health-exporter")


def default_state_folder() -> Path:
    if given := os.environ.get("STATE_DIRECTORY"):
        return Path(given.split(":")[0])  # systemd separates several folders with colons.
    if SYSTEM_STATE_FOLDER.is_dir():
        return SYSTEM_STATE_FOLDER
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), SYSTEM_STATE_FOLDER.name)


def parse_duration(text: str) -> float:
    """Returns the seconds in a duration such as 1h30m. A number without a unit is in seconds."""
    text = text.strip().lower()
    if re.fullmatch(_NUMBER, text):
        text += "s"
    if not text or len(text) > 64 or _PART.sub("", text):
        raise ValueError("expected a duration such as 500ms, 5s, 2m or 1h30m")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text))
    if seconds > LONGEST_DURATION:
        raise ValueError("expected at most 365d")
    return seconds


def parse_timeout(text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise ValueError("expected more than 0s")
    return seconds


def parse_share(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,3})?%", text) or not 0 < float(text[:-1]) <= 100:
        raise ValueError("expected a share above 0% and up to 100%, such as 10%")
    return float(text[:-1]) / 100


def parse_size(text: str) -> int:
    """Returns the bytes in a size such as 50MiB."""
    match = re.fullmatch(rf"({_NUMBER}) *(?:([kmg])(i?))?b?", text.strip().lower())
    if not match:
        raise ValueError("expected a size such as 50MiB")
    unit: int = (1024 if match[3] else 1000) ** " kmg".index(match[2] or " ")
    if not 2**20 <= float(match[1]) * unit <= 2**34:
        raise ValueError("expected from 1MiB to 16GiB")
    return int(float(match[1]) * unit)


class Address(NamedTuple):
    host: str  # empty for all addresses
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str) -> Address:
    match = _ADDRESS.fullmatch(text.strip())
    if not match or int(match[3]) > 65535:
        raise ValueError("expected host:port, such as :9723, 127.0.0.1:9723 or [::1]:9723")
    return Address(match[1] or match[2], int(match[3]))
