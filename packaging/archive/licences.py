"""Collects the licences of all software in the archive."""

import importlib.metadata
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_FILE_NAMES = ("licen", "copying", "notice")
_INTRODUCTION = """\
# Software in this package

Each name below has a folder here that holds its licence as it was published. The libraries' file names and search
paths were changed, and their debugging symbols were removed. Python packages are unchanged, with their source, under
runtime/lib/.

| Name | Version | Licence |
| --- | --- | --- |
"""


class Part(NamedTuple):
    """One piece of software in the archive, with the texts of its licence."""

    name: str
    version: str
    licence: str
    texts: dict[str, bytes]


def _files_under(folder: Path) -> dict[str, bytes]:
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def _opening(source: Path, until: bytes) -> bytes:
    """Returns the beginning of a file, up to the first occurrence of `until`."""
    return source.read_bytes().partition(until)[0] + b"\n"


def from_conda(prefix: Path, taken: set[Path]) -> Iterator[Part]:
    """Yields each conda package that has a file among those that were copied into the archive."""
    for file in prefix.glob("conda-meta/*.json"):
        record = json.loads(file.read_bytes())
        if taken & {prefix / name for name in record["files"]}:
            texts = _files_under(Path(record["extracted_package_dir"], "info/licenses"))
            # SQLite is in the public domain, as the top of its header file says.
            if record["name"] == "libsqlite" and not texts:
                texts = {"LICENSE": _opening(prefix / "include/sqlite3.h", until=b"\n*****")}
            yield Part(record["name"], record["version"], record["license"], texts)


def from_wheels(folder: Path, ours: str) -> Iterator[Part]:
    """Yields each Python package in the folder. The project itself is left out if it has no licence file."""
    for info in folder.glob("*.dist-info"):
        metadata = importlib.metadata.PathDistribution(info).metadata
        texts = {
            name.removeprefix("licenses/"): text
            for name, text in _files_under(info).items()
            # The files in sboms/ list the libraries that are compiled into the package.
            if name.lower().startswith(_FILE_NAMES) or name.startswith("sboms/")
        }
        # This package has its licence only at the top of its module.
        if metadata["Name"] == "nvidia-ml-py" and not texts:
            texts = {"LICENSE": _opening(folder / "pynvml.py", until=b"\n\n")}
        stated = [*metadata.get_all("License-Expression", []), *metadata.get_all("License", []), "see its folder"]
        if texts or metadata["Name"] != ours:
            yield Part(metadata["Name"], metadata["Version"], stated[0].partition("\n")[0], texts)


def write(folder: Path, parts: list[Part]) -> None:
    folder.mkdir()
    rows = ""
    for part in sorted(parts, key=lambda part: part.name.lower()):
        if not part.texts:
            raise SystemExit(f"{part.name} {part.version} has no licence text, so it can't be distributed")
        for name, text in part.texts.items():
            (file := folder / part.name / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text)
        rows += f"| {part.name} | {part.version} | {part.licence} |\n"
    (folder / "README.md").write_text(_INTRODUCTION + rows)
