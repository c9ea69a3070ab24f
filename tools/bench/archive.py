"""Compares the start time of the archive with that of the wheel. Exits 1 if the archive is over a tenth slower."""

import argparse
import os
import platform
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.daemon_process import ROOT

NAME = "gpu-health-exporter"
RUNS = 21
MAX_RATIO = 1.1
# The first command is small. The second imports everything that the daemon imports before it listens. The third starts
# both the NVML worker and a probe.
COMMANDS = (["explain", "79"], ["--config.check"], ["doctor", "--demo"])


def _unpack(archive: str | None, folder: Path) -> Path:
    """Unpacks the archive, which is built first if none is given. Returns the path of its command."""
    archive = archive or subprocess.check_output([ROOT / "packaging/archive/build", folder], text=True).strip()
    (top := folder / "archive").mkdir()
    # --touch gives the files new times, as `cp -r` does. That would make ordinary bytecode files invalid.
    subprocess.run(["tar", "-xf", archive, "-C", top, "--strip-components=1", "--touch"], check=True)
    print(f"The archive: {os.path.getsize(archive) / 2**20:.1f} MiB packed.")
    return top / NAME


def _install_wheel(folder: Path) -> Path:
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    for what in (["--requirement", f"{ROOT}/packaging/locks/runtime.txt"], ["--no-deps", str(ROOT)]):
        subprocess.run([folder / "bin/pip", "install", "--quiet", *what], check=True)
    return folder / "bin" / NAME


def _cpu_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def _milliseconds(program: Path, arguments: list[str]) -> tuple[float, float]:
    """Runs the program once. Returns the time from start to exit, and the CPU time."""
    # The PATH is empty, because doctor would ask any Python on the PATH about PyTorch.
    environment = {"PATH": str(program.with_name("nothing")), "LANG": "C.UTF-8"}
    began, cpu = time.perf_counter(), _cpu_seconds()
    done = subprocess.run([program, *arguments], env=environment, capture_output=True)
    if done.returncode not in (0, 1) or not done.stdout:  # Status 1 is normal, because the demo has a faulty GPU.
        raise RuntimeError(f"{program} {arguments} failed: {done.stderr.decode()}")
    return 1000 * (time.perf_counter() - began), 1000 * (_cpu_seconds() - cpu)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", nargs="?", help="The archive to measure. By default a new archive is built.")
    given = parser.parse_args().archive
    missed = False
    with tempfile.TemporaryDirectory(prefix="archive-") as name:
        programs = _unpack(given, Path(name)), _install_wheel(Path(name, "wheel"))
        print(
            f"The wheel on Python {platform.python_version()}; {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}."
        )
        print(f"{f'Median of {RUNS}, in ms':28}{'archive':>8}{'wheel':>8}")
        for arguments in COMMANDS:
            turns = [[_milliseconds(program, arguments) for program in programs] for _ in range(RUNS)]
            for column, what in enumerate(("time", "CPU")):
                archive, wheel = (statistics.median(turn[which][column] for turn in turns) for which in (0, 1))
                slower = archive > MAX_RATIO * wheel
                print(
                    f"{' '.join(arguments) + ': ' + what:28}{archive:8.0f}{wheel:8.0f}{'  missed' * slower}", flush=True
                )
                missed |= slower
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
