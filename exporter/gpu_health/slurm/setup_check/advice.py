"""What `check-settings` tells an admin, and the lines of Slurm's files that its advice points to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Literal, NamedTuple

from gpu_health.slurm import conf_files

# "Not wired" means that Slurm certainly never runs a hook. Only that kind changes the exit status.
Kind = Literal["Not wired", "Can't tell", "Advice"]


class Change(NamedTuple):
    """One thing that an admin should do."""

    instruction: str  # a sentence, which names the file and the line
    text: str = ""  # the exact line to write or to run


class Advice(NamedTuple):
    """Something that goes wrong, and the changes that end it."""

    problem: str
    changes: tuple[Change, ...] = ()
    kind: Kind = "Advice"


class Setting(NamedTuple):
    """One KEY=VALUE in one of Slurm's files."""

    value: str
    file: Path
    number: int
    line: str  # the whole line, which may have other settings too

    @property
    def place(self) -> str:
        return f"{self.file}:{self.number}"


class ConfFile:
    """One of Slurm's files, with the files that it includes. Keys may be given in any case."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._settings: dict[str, list[Setting]] = defaultdict(list)
        reader = conf_files.Reader(path)
        for file, number, line in reader.lines():
            for key, value in conf_files.parse_line(line).items():
                self._settings[key].append(Setting(value, file, number, line))
        self.unread = reader.unread

    def every(self, key: str) -> list[Setting]:
        return self._settings.get(key.lower(), [])

    def value(self, key: str) -> str:
        """Returns the key's last value in lower case, or "" if the key is not set."""
        return found[-1].value.lower() if (found := self.every(key)) else ""

    def items(self, key: str) -> set[str]:
        """Returns the items of a list with commas, in lower case."""
        return {item.strip() for item in self.value(key).split(",")} - {""}

    def add(self, key: str, value: object) -> Change:
        return Change(f"Add to {self.path}:", _pair(key, value))

    def write(self, key: str, value: object | None) -> Change:
        """Returns the change that gives the key this value, or that removes the key if the value is None."""
        return rewrite(found[-1], key, value) if (found := self.every(key)) else self.add(key, value)

    def edit_list(self, key: str, add: str = "", remove: Collection[str] = ()) -> Change:
        """Returns the change that adds or removes items, and keeps the site's other items as they are written."""
        written = [item.strip() for found in self.every(key)[-1:] for item in found.value.split(",")]
        kept = [item for item in written if item.lower() not in remove]
        return self.write(key, ",".join(filter(None, [*kept, add])) or None)


def rewrite(setting: Setting, key: str, value: object | None) -> Change:
    """Returns the change of one setting. Other settings on the same line stay."""
    pair = "" if value is None else _pair(key, value)
    line = conf_files.PAIR.sub(lambda old: pair if old[1].lower() == key.lower() else old[0], setting.line).strip()
    return Change(f"Change {setting.place} to:", line) if line else Change(f"Remove {setting.place}.")


def _pair(key: str, value: object) -> str:
    return f'{key}="{value}"' if " " in str(value) else f"{key}={value}"
