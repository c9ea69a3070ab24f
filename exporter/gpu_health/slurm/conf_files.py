"""Finds and parses Slurm's configuration files. Reading the files puts no load on the Slurm controller."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpu_health.common.files import read_text

# The last folder is the one that Slurm uses in its "configless" mode.
USUAL_FOLDERS = ("/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc", "/run/slurm/conf")
_MAX_FILE_SIZE = 16 * 2**20
_MAX_INCLUDE_DEPTH = 8
PAIR = re.compile(r'(?<![^\s])(\w+)\s*=\s*(?:"([^"]*)"|(\S*))')

Line = dict[str, str]  # the KEY=VALUE pairs of one line, with the keys in lower case


def find_slurm_conf(given: str) -> Path | None:
    """Returns the given path of slurm.conf, or else its usual path. Returns None if there is no such file."""
    paths = [given] if given else [f"{folder}/slurm.conf" for folder in USUAL_FOLDERS]
    return next((Path(path) for path in paths if os.path.isfile(path)), None)


def read_lines(path: Path) -> Iterator[Line]:
    """Yields the parsed lines of a file, and follows Include lines. A file that can't be read has no lines."""
    return (parse_line(text) for _, _, text in Reader(path).lines())


def parse_line(text: str) -> Line:
    return {key.lower(): quoted or bare for key, quoted, bare in PAIR.findall(text)}


class Reader:
    """Reads one of Slurm's files, together with the files that it includes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._cluster = os.environ.get("SLURM_CLUSTER_NAME") or "%c"  # Slurm does not give this to a health check.
        self.unread: list[Path] = []  # the files that `lines` has found missing or forbidden

    def lines(self) -> Iterator[tuple[Path, int, str]]:
        """Yields the file, the number and the text of each line that has settings."""
        return self._lines((self._path,))

    def _lines(self, chain: tuple[Path, ...]) -> Iterator[tuple[Path, int, str]]:
        """Reads the last file of the chain. Each of the files before it includes the next."""
        path = chain[-1]
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            self.unread.append(path)
        for number, text in _joined_lines(read_text(path, _MAX_FILE_SIZE)):
            start = text[:8].lower()
            if start in ("include ", "include\t"):
                for included in self._included(text[8:].strip(), path):
                    if included not in chain and len(chain) <= _MAX_INCLUDE_DEPTH:
                        yield from self._lines((*chain, included))
                continue
            if start == "clustern":
                self._cluster = parse_line(text).get("clustername", self._cluster).lower()
            yield path, number, text

    def _included(self, name: str, including: Path) -> list[Path]:
        """Returns the files that an Include line names.

        New releases of Slurm look for a relative name beside slurm.conf, and old ones beside the including file.
        """
        name = name.replace("%c", self._cluster)
        for folder in (self._path.parent, including.parent):
            if found := matching_files(folder, name):
                return found
        return [self._path.parent / name]


def matching_files(folder: Path, pattern: str) -> list[Path]:
    """Returns the files that match a glob pattern, which may be relative to the folder."""
    if "\0" in pattern:
        return []
    return [Path(name) for name in sorted(glob.glob(os.path.join(glob.escape(str(folder)), pattern)))]


def _joined_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields each line's number and its text without the comment. A line that ends in a backslash goes on below."""
    parts: list[str] = []
    for number, line in enumerate([*re.sub(r"(?<!\\)#.*", "", text).split("\n"), ""], 1):
        if (line := line.rstrip()).endswith("\\"):
            parts.append(line[:-1])
            continue
        if whole := ("".join(parts) + line).strip():
            yield number - len(parts), whole
        parts.clear()


def last_values(lines: Iterable[Line]) -> Line:
    """Returns the last value of each key, in lower case."""
    return {key: value.lower() for line in lines for key, value in line.items()}
