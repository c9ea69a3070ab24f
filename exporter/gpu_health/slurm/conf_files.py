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
_PAIR = re.compile(r'(?<![^\s])(\w+)\s*=\s*(?:"([^"]*)"|(\S*))')

Line = dict[str, str]  # the KEY=VALUE pairs of one line, with the keys in lower case


def find_slurm_conf(given: str) -> Path | None:
    """Returns the given path of slurm.conf, or else its usual path. Returns None if there is no such file."""
    paths = [given] if given else [f"{folder}/slurm.conf" for folder in USUAL_FOLDERS]
    return next((Path(path) for path in paths if os.path.isfile(path)), None)


def read_lines(path: Path, depth: int = 0) -> Iterator[Line]:
    """Yields the parsed lines of a file, and follows Include lines. A file that can't be read has no lines."""
    text = re.sub(r"(?<!\\)#.*", "", read_text(path, _MAX_FILE_SIZE))
    for line in map(str.strip, re.sub(r"\\[ \t\r]*\n", "", text).splitlines()):
        if line[:8].lower() in ("include ", "include\t") and depth < _MAX_INCLUDE_DEPTH:
            name = line[8:].strip().replace("%c", os.environ.get("SLURM_CLUSTER_NAME", "%c"))
            for included in sorted(glob.glob(str(path.parent / name))):
                yield from read_lines(Path(included), depth + 1)
        elif line:
            yield {key.lower(): quoted or bare for key, quoted, bare in _PAIR.findall(line)}


def last_values(lines: Iterable[Line]) -> Line:
    """Returns the last value of each key, in lower case."""
    return {key: value.lower() for line in lines for key, value in line.items()}
