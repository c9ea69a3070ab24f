"""What happens past the limits that docs/reference/limits.md states."""

import asyncio
import contextlib
import select
import socket
import subprocess
import sys
import threading

import pytest

from gpu_health.common.text import LONGEST_NAME
from gpu_health.model.facts import MAX_GPUS, Identity, ProbeFailure
from gpu_health.monitor.changes import MAX_PROBES, ChangeLog
from gpu_health.sources.allocations import MAX_JOBS_PER_FILE, read_job_mapping
from gpu_health.web import server
from gpu_health.web.messages import Access
from gpu_health.web.routes import Routes
from rig import JOB, PATIENCE, becomes, run, soon

REQUEST = b"GET /-/healthy HTTP/1.1\r\nHost: x\r\n\r\n"


@pytest.mark.slow
def test_more_gpus_than_any_node_has(make_node):
    exporter = make_node(MAX_GPUS + 1).start("--probe.interval=0", ready=False)
    becomes(exporter.node_reasons, {"query_failed"})


@pytest.mark.parametrize(
    ("deadline", "sent", "answered"),
    [
        ("REQUEST_DEADLINE", REQUEST[:10], False),
        ("REQUEST_DEADLINE", REQUEST + REQUEST[:10], True),
        ("IDLE_DEADLINE", REQUEST, True),
    ],
)
def test_a_slow_or_idle_client_is_closed(monkeypatch, deadline, sent, answered):
    monkeypatch.setattr(server, "REQUEST_DEADLINE", 3600)
    monkeypatch.setattr(server, deadline, 1)

    async def until_closed():
        listener = socket.create_server(("127.0.0.1", 0))
        with contextlib.closing(server.Server([listener], Routes(demo=False, dcgm=False), Access())):
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            with contextlib.closing(writer):
                writer.write(sent)
                return await asyncio.wait_for(reader.read(), PATIENCE)

    assert asyncio.run(until_closed()).endswith(b"Healthy.\n") == answered


def test_passes_do_not_push_out_failures():
    history, gpu = ChangeLog(), Identity("0000:18:00.0")
    for number in range(1000):
        history.note_probe(gpu, "", ProbeFailure("context", "timeout") if number < 100 else None)
    assert sorted(each.summary for each in history.recent_probes()) == sorted(["failed", "passed"] * MAX_PROBES)


def test_a_duration_of_over_a_year():
    assert run("--config.check", "--fault.hold=365d").returncode == 0
    done = run("--config.check", "--fault.hold=366d")
    assert (done.returncode, "--fault.hold" in done.stderr) == (2, True)


def test_a_mapping_file_with_too_many_jobs_and_too_long_a_name(tmp_path):
    (tmp_path / "0").write_text("\n".join(["x" * 1000, *map(str, range(1000))]))
    jobs = read_job_mapping(tmp_path)["0"]
    assert (len(jobs), len(jobs[0].slurm_job)) == (MAX_JOBS_PER_FILE, LONGEST_NAME)


def test_a_gpu_with_too_many_processes_to_list_gets_no_context(node):
    node.set(0, processes=[(JOB + each, 1, None) for each in range(17_000)])
    exporter = node.start()
    soon(lambda: exporter.value("gpu_probe_success", gpu=1) and exporter.value("gpu_probe_skipped_total", gpu=0))
    assert (exporter.value("gpu_processes", gpu=0), node.journal("context", gpu=0)) == (None, [])


def test_check_gives_up_on_an_endless_document():
    def babble():
        with contextlib.suppress(OSError), listener.accept()[0] as client:
            client.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
            while True:
                client.sendall(b"x" * 2**20)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=babble, daemon=True).start()
        done = run("check", f"--url=http://127.0.0.1:{listener.getsockname()[1]}", "--timeout=1h")
    assert done.returncode == 3


def test_a_log_that_nobody_reads_loses_lines_and_blocks_nothing():
    code = (
        "import logging, sys; from gpu_health.common import logs; logs.set_up('info', 'logfmt')\n"
        "for _ in range(5000): logging.info('x' * 1000)\n"
        "print('done', flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert select.select([process.stdout], [], [], PATIENCE)[0] or process.kill()
        assert 0 < len(process.stderr.readlines()) < 5000
        assert process.stdout.read() == b"done\n"
