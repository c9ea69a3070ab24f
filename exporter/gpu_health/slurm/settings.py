"""Reads the hooks' settings file.

The hooks need a file, because Slurm passes them no arguments and none of the site's environment variables.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from gpu_health.common import host_list
from gpu_health.common.files import NOT_UTF8, decode_text
from gpu_health.common.text import closest, printable, suggestion
from gpu_health.config.values import parse_duration, parse_share
from gpu_health.model.incidents import STARTS, RepairStep
from gpu_health.model.reasons import REASONS
from gpu_health.model.verdicts import STATES

FOLDER = Path("/etc/gpu-health-exporter")
NUMBERINGS = ("auto", "either", "device-files", "pci")
UNKNOWN_NUMBERING = "unknown"  # the value of `numbering` if its line has a mistake
MAX_FILE_SIZE = 65536
QUALIFY = "qualify"

_LONGEST_RESET = 3600.0
_LINE = re.compile(r"([\w-]+)\s*[=:](.*)")
_ADDRESS = re.compile(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2})(\.[0-7])?")
_DEVICE = re.compile(r"/dev/nvidia[0-9]+|(?:gpu|mig)-[0-9a-f-]{36}")
_NONE = ("none", "no", "off", "false")
_SWITCH = dict.fromkeys(("yes", "true", "on", "1"), True) | dict.fromkeys(("no", "false", "off", "0"), False)


def _packaged_flags() -> tuple[str, ...]:
    """Returns the --config.file flag for the file that the deb and rpm packages install, if that file exists."""
    config = FOLDER / "config.yml"
    return (f"--config.file={config}",) if config.exists() else ()


class RepairLimit(NamedTuple):
    """How many nodes may be under repair at once: a number of nodes, or else a share of the GPU nodes."""

    share: float = 0.05
    nodes: int | None = None


@dataclass(frozen=True)
class HookSettings:
    """The settings of slurm-hooks.conf, with their defaults. Times are in seconds."""

    path: str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    slurm_conf: str = ""
    exporter: tuple[str, ...] = ("gpu-health-exporter",)  # slurm/run-hook reads this setting to start the exporter.
    url: str = "http://127.0.0.1:9723"
    url_flags: tuple[str, ...] = ()
    daemon_flags: tuple[str, ...] = field(default_factory=_packaged_flags)
    fail_on: tuple[str, ...] = ()
    numbering: tuple[str, ...] = ("auto",)
    drain_limit: float = 0.1
    dry_run: bool = False
    resume: bool = True
    require_pass: tuple[str, ...] | None = None  # "qualify" and its flags, or a site's own command; None if not set
    require_pass_timeout: float = 3600.0
    repair: tuple[RepairStep, ...] = ()
    repair_limit: RepairLimit = field(default_factory=RepairLimit)
    reset_timeout: float = 300.0
    boot_grace: float = 300.0
    # The default is longer than poll.timeout, so that a hung driver is recognised. Slurm allows a health check 60 s.
    check_timeout: float = 45.0
    prolog_timeout: float | None = None  # With None, the Prolog takes as long as Slurm's limits allow.
    held_wait: float = 3.0
    probe_pause: float = 60.0
    leftover_wait: float = 60.0
    tell_users: bool = True
    admin_comment: bool = False
    accept_demo: bool = False
    # This is not a key of the file. It is False if a mistake may hide a setting that keeps a node drained.
    knows_when_to_resume: bool = True

    def required_test(self, after_a_repair: bool) -> tuple[str, ...]:
        """Returns the test that a node must pass before it is resumed. The result is empty if there is none."""
        if self.require_pass is None:
            return (QUALIFY,) if after_a_repair else ()
        return self.require_pass


# A key with a mistake has its default, except for the keys below. For them the default might do what the site wanted
# to prevent, so the hooks assume the most careful value.
_NO_RESUME: dict[str, Any] = {"knows_when_to_resume": False}
_NO_REPAIR: dict[str, Any] = {"repair": ()}
_AFTER_A_MISTAKE: dict[str, dict[str, Any]] = {
    "numbering": {"numbering": (UNKNOWN_NUMBERING,)},
    "dry-run": {"dry_run": True},
    **dict.fromkeys(("repair", "repair-limit", "reset-timeout"), _NO_REPAIR),
    **dict.fromkeys(("resume", "require-pass", "require-pass-timeout", "fail-on", "daemon-flags"), _NO_RESUME),
}


def _text(words: list[str]) -> str:
    return " ".join(words)


def _not_empty(words: list[str]) -> list[str]:
    if not any(words):
        raise ValueError("expected a value")
    return words


def _url(words: list[str]) -> str:
    return "" if _text(words).lower() in _NONE else _text(words)


def _switch(words: list[str]) -> bool:
    if (value := _SWITCH.get(_text(words).lower())) is None:
        raise ValueError("expected yes or no")
    return value


def _seconds(words: list[str]) -> float:
    if re.fullmatch(r"[0-9]{1,10}(\.[0-9]+)?", _text(words)):  # Sites write a huge number to mean "for ever".
        return float(words[0])
    try:
        return parse_duration(_text(words))
    except ValueError:
        raise ValueError("expected a number of seconds, or a duration such as 5m") from None


def _flags(words: list[str]) -> tuple[str, ...]:
    is_quoted_whole = len(words) == 1 and re.search(r"\s--|^--[^=\s]+\s", words[0])
    return tuple(shlex.split(words[0]) if is_quoted_whole else filter(None, words))


def _test_command(words: list[str]) -> tuple[str, ...] | None:
    if len(words) == 1 and not os.path.exists(words[0]):  # The whole command may be in one pair of quotes.
        words = shlex.split(words[0])
    if _SWITCH.get(_text(words).lower()):
        raise ValueError("expected qualify, or a command")
    if not _text(words):
        return None
    if _text(words).lower() in _NONE:
        return ()
    return (QUALIFY if words[0].lower() == QUALIFY else words[0], *words[1:])


def _items(words: list[str]) -> str:
    """Returns the text of a list in lower case, without the square brackets that may surround it."""
    text = _text(words).lower().strip()
    return text[1:-1] if text.startswith("[") and text.endswith("]") else text


def _fail_on(words: list[str]) -> tuple[str, ...]:
    names, known = re.findall(r"[^,\s]+", _items(words).replace("-", "_")), [*STATES, *REASONS]
    for name in names:
        if name not in known:
            raise ValueError(f"{name[:80]!r} is not a state or a reason{suggestion(name[:80], known)}")
    return tuple(names)


def _repair(words: list[str]) -> tuple[RepairStep, ...]:
    names = re.findall(r"[^,\s]+", _items(words))
    if not (set(names) <= STARTS.keys() or _text(names) in _NONE):
        raise ValueError("expected reset, reboot, both of them, or no")
    return tuple(step for step in STARTS if step in names)


def _repair_limit(words: list[str]) -> RepairLimit:
    if re.fullmatch(r"[1-9][0-9]{0,6}", text := "".join(words)):
        return RepairLimit(nodes=int(text))
    try:
        return RepairLimit(parse_share(text))
    except ValueError:
        raise ValueError("expected a share of the GPU nodes such as 5%, or a number of nodes from 1 up") from None


def _reset_timeout(words: list[str]) -> float:
    if not 1 <= (seconds := _seconds(words)) <= _LONGEST_RESET:
        raise ValueError("expected a time from 1s to 1h")
    return seconds


def _numbering(words: list[str]) -> tuple[str, ...]:
    text = _items(_not_empty(words))
    if (kind := re.sub(r"[_ ]", "-", text)) in NUMBERINGS:
        return (kind,)
    return tuple(map(_device, _not_empty(list(host_list.expand(text)))))


def _device(name: str) -> str:
    """Returns a device's name in its standard form. Raises ValueError if the name is not that of a device."""
    if address := _ADDRESS.fullmatch(name):
        return f"{int(address[1] or '0', 16):04x}:{address[2]}{address[3] or '.0'}"
    if not _DEVICE.fullmatch(name):
        raise ValueError(f"expected {', '.join(NUMBERINGS)}, or a list of device files, PCI addresses or UUIDs")
    return name


_PARSERS: dict[str, Callable[[list[str]], Any]] = {
    "path": lambda words: _text(_not_empty(words)),
    "slurm-conf": _text,
    "exporter": lambda words: tuple(_not_empty(words)),
    "url": _url,
    "url-flags": _flags,
    "daemon-flags": _flags,
    "fail-on": _fail_on,
    "numbering": _numbering,
    "drain-limit": lambda words: parse_share("".join(words)),
    "dry-run": _switch,
    "resume": _switch,
    "require-pass": _test_command,
    "require-pass-timeout": _seconds,
    "repair": _repair,
    "repair-limit": _repair_limit,
    "reset-timeout": _reset_timeout,
    "boot-grace": _seconds,
    "check-timeout": _seconds,
    "prolog-timeout": lambda words: None if _text(words).lower() in ("", "auto") else _seconds(words),
    "held-wait": _seconds,
    "probe-pause": _seconds,
    "leftover-wait": _seconds,
    "tell-users": _switch,
    "admin-comment": _switch,
    "accept-demo": _switch,
}


def usual_file() -> Path:
    return FOLDER / "slurm-hooks.conf"


def load(given: Path | None) -> tuple[HookSettings, list[str]]:
    """Reads the given settings file, or the default file. Returns the settings and every mistake.

    The valid lines apply even if other lines have mistakes, so that a mistake does not switch the hooks off.
    """
    file = given or usual_file()
    if not given and not os.path.lexists(file):
        return HookSettings(), []
    try:
        settings, mistakes = parse(_read(file))
    except (OSError, ValueError) as error:
        return HookSettings(**_NO_RESUME), [f"{file}: {error.strerror if isinstance(error, OSError) else error}"]
    return settings, [f"{file}:{mistake}" for mistake in mistakes]


def _read(file: Path) -> str:
    """Returns the file's text. Bytes that are not UTF-8 become U+FFFD, because they do no harm inside a comment."""
    with open(file, "rb") as opened:
        data = opened.read(MAX_FILE_SIZE + 1)
    if len(data) > MAX_FILE_SIZE:
        raise ValueError(f"larger than {MAX_FILE_SIZE // 1024} KiB")
    return decode_text(data, errors="strict" if b"\0" in data else "replace")  # No line of a UTF-16 file is readable.


def parse(text: str) -> tuple[HookSettings, list[str]]:
    """Returns the settings in the text, and the mistakes. Each mistake starts with its line number."""
    values, mistakes = {}, []
    careful_values: dict[str, Any] = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        match = _LINE.fullmatch(line)
        typed = printable(match[1] if match else line.split()[0], 40)
        key = typed.lower().replace("_", "-")
        try:
            if not match:
                raise ValueError("expected KEY = VALUE")
            if key not in _PARSERS:
                raise ValueError(f"not a setting{suggestion(key, _PARSERS)}")
            values[key.replace("-", "_")] = _value(key, match[2])
        except ValueError as error:
            mistakes.append(f"{number}: {typed}: {error}")
            value = match[2] if match else "".join(line.split(maxsplit=1)[1:])
            if (meant := closest(key, _PARSERS)) and not ((match or value) and _is_default(meant, value)):
                careful_values |= _AFTER_A_MISTAKE.get(meant, {})
    return HookSettings(**values | careful_values), mistakes


def _value(key: str, text: str) -> Any:
    words = shlex.split(text, comments=True)
    if "\ufffd" in _text(words):
        raise ValueError(NOT_UTF8)
    return _PARSERS[key](words)


def _is_default(key: str, text: str) -> bool:
    """Says whether the text gives the key's default value. A misspelt key with such a value hides nothing."""
    try:
        return bool(_value(key, text) == getattr(HookSettings(), key.replace("-", "_")))
    except ValueError:
        return False


def exporter_command(settings: HookSettings) -> list[str] | None:
    """Returns the command that starts the exporter, or None if the program is missing.

    It searches in the same way as slurm/run-hook.
    """
    beside_hooks = Path(sys.prefix).parent / "slurm"  # The release archive has a link to the exporter in this folder.
    first, *rest = settings.exporter
    for words in ([first], first.split()):  # The whole command may be in one pair of quotes.
        if program := words and shutil.which(words[0], path=f"{beside_hooks}:{settings.path}"):
            return [program, *words[1:], *rest]
    return None


def with_files_checked(settings: HookSettings) -> tuple[HookSettings, list[str]]:
    """Treats each program or file that this node does not have as a mistake. Returns the settings and the mistakes."""
    mistakes = []
    if not exporter_command(settings):
        mistakes.append(f"exporter: there is no program {settings.exporter[0]!r} on the hooks' path")
        settings = replace(settings, exporter=HookSettings.exporter)
    if absent := [program for program in ("scontrol", "sinfo") if not shutil.which(program, path=settings.path)]:
        mistakes += [f"path: there is no program {program} in any of these folders" for program in absent]
        settings = replace(settings, path=f"{settings.path}:{HookSettings.path}")
    for test in settings.required_test(after_a_repair=False)[:1]:
        if test != QUALIFY and not shutil.which(test, path=settings.path):
            mistakes.append(f"require-pass: there is no program {test!r} on the hooks' path")
            settings = replace(settings, **_NO_RESUME)
    if settings.slurm_conf and not os.path.isfile(settings.slurm_conf):
        mistakes.append(f"slurm-conf: there is no file {settings.slurm_conf!r}")
        settings = replace(settings, slurm_conf="")
    return settings, mistakes
