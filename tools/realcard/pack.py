"""Packs the kit into one file, which needs only Python to run. `make realcard` runs this module."""

import argparse
import importlib.metadata
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from tools.realcard.session import ROOT

MAX_BYTES = 40 * 2**20
_MACHINE = "x86_64"
_SOURCES = ("exporter", "docs/runbooks", "slurm", "tools/realcard", "tests/support")
_FOR_THE_TESTS = ("pytest", "hypothesis")
_PLATFORMS = ("manylinux2014", "manylinux_2_28")


def _files(folder: Path) -> Iterator[Path]:
    return (path for path in sorted(folder.rglob("*")) if path.is_file() and "__pycache__" not in path.parts)


def own_files() -> dict[str, Path]:
    """Returns the project's files that go into the kit, keyed by their names in the archive.

    Only the tests that are marked `gpu` are included, because the other tests need many more dependencies.
    """
    paths = [path for source in _SOURCES for path in _files(ROOT / source)]
    paths += [ROOT / "pyproject.toml", ROOT / "tools/__init__.py", ROOT / "tests/conftest.py"]
    paths += [path for path in (ROOT / "tests").rglob("test_*.py") if re.search(r"mark\.gpu\b", path.read_text())]
    return {str(path.relative_to(ROOT)): path for path in paths} | {"__main__.py": ROOT / "tools/realcard/unpack.py"}


def _download(folder: Path, python: str) -> dict[str, Path]:
    """Downloads the dependencies for the GPU machine, in the versions that are installed here. Returns the files."""
    requirements = importlib.metadata.requires("gpu-health-exporter") or []
    names = [re.split(r"[^\w.-]", line)[0] for line in requirements if "extra ==" not in line]
    command = [
        *(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--disable-pip-version-check"),
        *(f"--target={folder}", "--only-binary=:all:", f"--python-version={python}"),
        *(f"--platform={platform}_{_MACHINE}" for platform in _PLATFORMS),
        *(f"{name}=={importlib.metadata.version(name)}" for name in (*names, *_FOR_THE_TESTS)),
    ]
    if subprocess.run(command).returncode:
        sys.exit("pip could not fetch the kit's dependencies")
    return {f"packages/{path.relative_to(folder)}": path for path in _files(folder)}


def _revision() -> str:
    try:
        return subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def write_archive(path: Path, files: Mapping[str, Path], python: str, max_bytes: int = MAX_BYTES) -> int:
    """Writes the archive and returns its size. If the archive is too large, removes it and exits."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for name, source in files.items():
            archive.write(source, name)
        archive.writestr("REVISION", _revision())
        archive.writestr("TARGET", f"Python {python} on linux {_MACHINE}")
    if (size := path.stat().st_size) >= max_bytes:
        path.unlink()
        sys.exit(f"the kit would take {size / 2**20:.1f} MiB, and must stay under {max_bytes / 2**20:g} MiB")
    return size


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Packs the kit for a real card.")
    parser.add_argument(
        "file", nargs="?", type=Path, default=Path("dist/realcard.pyz"), help="The file to write. Default: %(default)s."
    )
    parser.add_argument(
        "--python", default="3.12", metavar="3.N", help="The Python version on the GPU machine. Default: %(default)s."
    )
    arguments = parser.parse_args()
    file, python = arguments.file, arguments.python
    if not re.fullmatch(r"3\.[1-9][0-9]", python):
        parser.error(f"--python: expected a version such as 3.12, from 3.10 on, not {python!r}")
    with tempfile.TemporaryDirectory() as downloads:
        packed = write_archive(file, own_files() | _download(Path(downloads), python), python)
    print(f"Wrote {file}, {packed / 2**20:.1f} MiB. On the GPU machine, run: python3 {file.name}")
