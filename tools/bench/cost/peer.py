"""Installs and runs the peer: nvitop-exporter, with which this exporter is compared."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from tests.support.daemon_process import ROOT, free_port, get, until
from tools.bench.cost.measure import Subject

NAME, VERSION = "nvitop-exporter", "1.7.2"
_HOME = ROOT / ".tools" / NAME


def install() -> None:
    if not any(_HOME.glob(f"lib/*/site-packages/nvitop_exporter-{VERSION}.dist-info")):
        subprocess.run([sys.executable, "-m", "venv", _HOME], check=True)
        subprocess.run([_HOME / "bin/pip", "install", "-q", f"{NAME}=={VERSION}"], check=True)


@contextlib.contextmanager
def running(interval: float, environment: Mapping[str, str], log: Path) -> Iterator[Subject]:
    port = free_port()
    flags = ["--hostname=peer", "--bind-address=127.0.0.1", f"--port={port}", f"--interval={interval}"]
    with log.open("wb") as file:
        process = subprocess.Popen(
            [str(_HOME / "bin/python"), "-m", "tools.bench.cost.peer_program", *flags],
            cwd=ROOT,
            env={**os.environ, **environment, "PYTHONPATH": str(ROOT / "exporter")},
            stdout=file,
            stderr=file,
        )

    def has_polled() -> bool:
        if process.poll() is not None:
            raise RuntimeError(f"{NAME} ended: {log.read_text(errors='replace')[-2000:]}")
        with contextlib.suppress(ConnectionError):
            return b'uuid="GPU-' in get(port, "/metrics")[1]
        return False

    try:
        until(has_polled, NAME, every=0.2)
        yield Subject(process.pid, port)
    finally:
        process.kill()
        process.wait()
