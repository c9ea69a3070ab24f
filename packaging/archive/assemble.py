"""Assembles the archive. Usage: assemble.py WORK OUT

The script `build` runs this with the same Python that goes into the archive.
"""

import gzip
import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import licences
import runtime

NAME = "gpu-health-exporter"
HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
LARGEST = 40 * 2**20

# An administrator needs these files without cloning the repository. Each keeps its path in the archive.
FILES = [
    "README.md",
    "LICEN[CS]E*",
    "docs/**/*.md",
    "docs/**/*.json",
    "docs/**/*.png",
    "examples/*.yml",
    "grafana/dashboards/*.json",
    "grafana/provisioning/dashboards/*.yml",
    "node-problem-detector/*",
    "prometheus/*.yml",
    "slurm/*",
    "systemd/*",
]


def add_exporter(packages: Path) -> None:
    """Installs the exporter and its libraries, from wheels that need at most glibc 2.28.

    Without the platform tags, pip would choose the newest wheels that the build machine can run.
    """
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(28, 16, -1))]
    platforms = [f"--platform={tag}_{platform.machine()}" for tag in tags]
    subprocess.run([ROOT / "packaging/install-locked", sys.executable, "runtime", packages, *platforms], check=True)


def add_command(top: Path) -> None:
    """Builds the launcher into bin/, a folder that users can add to PATH and that SELinux labels as programs."""
    (command := top / "bin" / NAME).parent.mkdir()
    runtime.tool("gcc", "-Os", "-s", "-Wall", "-Wextra", "-Werror", "-o", command, HERE / "launcher.c")
    runtime.tool("patchelf", "--remove-rpath", command)
    shutil.copy(HERE / "start.py", top / f"runtime/{NAME}.py")
    (top / NAME).symlink_to(f"bin/{NAME}")
    # slurm/run-hook looks for the exporter in its own folder first.
    (top / "slurm" / NAME).symlink_to(f"../bin/{NAME}")


def add_files(top: Path) -> None:
    for file in (file for pattern in FILES for file in ROOT.glob(pattern) if file.is_file()):
        (copy := top / file.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)


def pack(top: Path, name: str, archive: Path) -> None:
    """Writes the tar file, with no trace of the build machine's users.

    If SOURCE_DATE_EPOCH is set, the same sources give the same bytes.
    """
    built = int(os.environ.get("SOURCE_DATE_EPOCH") or time.time())

    def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        mode = 0o755 if entry.mode & 0o100 else 0o644
        return entry.replace(uid=0, gid=0, uname="root", gname="root", mtime=built, mode=mode, deep=False)

    with (
        archive.open("wb") as file,
        gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=built) as packed,
        tarfile.open(fileobj=packed, mode="w") as tar,
    ):
        tar.add(top, name, filter=anonymous)


def main(work: Path, out: Path) -> None:
    top = work / NAME
    packages = top / "runtime" / runtime.PACKAGES
    taken = runtime.add_python(top / "runtime")
    add_exporter(packages)
    runtime.compile_all(top / "runtime")
    add_files(top)
    add_command(top)
    licences.write(
        top / "licenses", [*licences.from_conda(runtime.CONDA, taken), *licences.from_wheels(packages, NAME)]
    )

    (ours,) = importlib.metadata.distributions(name=NAME, path=[str(packages)])
    archive = work / f"{NAME}-{ours.version}-linux-{platform.machine()}.tar.gz"
    pack(top, f"{NAME}-{ours.version}", archive)
    if (size := archive.stat().st_size) > LARGEST:
        raise SystemExit(f"the archive has grown to {size / 2**20:.1f} MiB, but the limit is {LARGEST // 2**20} MiB")
    out.mkdir(parents=True, exist_ok=True)
    print(shutil.move(archive, out / archive.name))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
