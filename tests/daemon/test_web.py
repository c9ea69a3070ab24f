"""HTTP as Prometheus uses it, and as careless clients do."""

import asyncio
import contextlib
import gzip
import http.client
import os
import re
import socket
from urllib.parse import urldefrag, urljoin

import pytest
from prometheus_client.openmetrics import parser as openmetrics

from gpu_health.commands import runbooks
from gpu_health.outputs.catalogue import Family
from gpu_health.outputs.exposition import TEXT, Exposition
from gpu_health.web import runbook_pages
from gpu_health.web.messages import LARGEST_REQUEST
from gpu_health.web.server import MAX_CONNECTIONS
from rig import JOB, becomes, run

PROMETHEUS_ACCEPTS = "application/openmetrics-text;version=1.0.0;q=0.6,text/plain;version=0.0.4;q=0.3,*/*;q=0.2"


def raw(exporter, request):
    with socket.create_connection(("127.0.0.1", exporter.port), 30) as client:
        client.sendall(request)
        return client.makefile("rb").readline()


def test_formats_and_routes(node):
    node.set(0, processes=[(JOB, 900, None)])
    node.set(1, mig=True, instances=2)
    node.log(node.xid_line(0, 95))
    exporter = node.start("--compat.dcgm", "--expect.gpus=3")
    response = exporter.get("/metrics?x=1", {"Accept": PROMETHEUS_ACCEPTS, "Accept-Encoding": "br, gzip"})
    assert response.getheader("Content-Type").startswith("application/openmetrics-text")
    families = openmetrics.text_string_to_metric_families(gzip.decompress(response.body).decode())
    assert {"gpu_xid_errors", "gpu_mig_info", "DCGM_FI_DEV_PCIE_REPLAY_COUNTER"} <= {each.name for each in families}
    assert exporter.get("/metrics", {"Accept-Encoding": "gzip;q=0"}).body.startswith(b"# HELP")
    head = exporter.get("/metrics", method="HEAD")
    assert (head.status, head.body, int(head.getheader("Content-Length")) > 0) == (200, b"", True)
    assert (exporter.get("/nothing").status, exporter.get("/metrics", method="POST").status) == (404, 405)

    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", exporter.port)) as connection:
        ports = set()
        for _ in range(3):
            connection.request("GET", "/-/healthy")
            assert connection.getresponse().read() == b"Healthy.\n"
            ports.add(connection.sock.getsockname())
        assert len(ports) == 1

    assert b" 400 " in raw(exporter, b"\x16\x03\x01 junk\r\n\r\n")
    assert b" 431 " in raw(exporter, b"GET / HTTP/1.1\r\nX: " + b"x" * LARGEST_REQUEST)
    assert b" 200 " in raw(exporter, b"GET /metrics HTTP/1.0\r\n\r\n")


def test_requests_in_a_row_however_their_lines_end(node):
    request = b"GET /-/healthy HTTP/1.1\r\nHost: x\r\n\r\n"
    with socket.create_connection(("127.0.0.1", node.start().port), 30) as client:
        client.sendall(request + b"\r\n" + request.replace(b"\r", b"") * 2 + b"GET /-/healthy HTTP/1.0\r\n\r\n")
        assert client.makefile("rb").read().count(b"Healthy.") == 4


def test_stalled_clients_do_not_starve_a_scrape(node):
    exporter = node.start()
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(socket.create_connection(("127.0.0.1", exporter.port), 30)) for _ in range(300)]
        for client in clients[-20:]:  # these ask a lot and never read
            client.sendall(b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n" * 300)
        assert exporter.value("gpu_available") == 2
        assert clients[0].recv(1) == b""
        exporter.after_polls(2)
        assert exporter.value("process_open_fds") < MAX_CONNECTIONS + 30
        assert exporter.stop() == 0


def test_ipv6(node):
    if not socket.has_dualstack_ipv6():
        pytest.skip("this kernel has no IPv6")
    exporter = node.start("--web.listen-address=[::1]:0", ready=False)
    becomes(lambda: run("check", f"--url=http://[::1]:{exporter.port}").returncode, 0)


def test_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        done = run(f"--web.listen-address={address}")
    assert (done.returncode, address in done.stderr) == (1, True)


def test_exposition_guards_against_twins_and_labels_that_cannot_be_encoded():
    exposition = Exposition({"x": Family("x", "Help.")})
    exposition.update(
        [((), [("x", (("a", "\udcff\n"),), 1), ("x", (), 2), ("x", (), 3), ("x", (("a", "b"),), float("nan"))])]
    )
    assert exposition.page(TEXT).splitlines()[2:] == [b'x{a="?\\n"} 1.0', b"x 2.0"]


def test_every_runbook_is_served_and_no_link_in_one_is_dead(node):
    exporter = node.start(ready=False)
    paths = [f"/docs/runbooks/{name}.md" for name in ("README", *runbooks.names())]
    answers = {path: exporter.get(path) for path in ("/", *paths)}
    assert {(answer.status, answer.getheader("Content-Type")) for answer in answers.values()} == {
        (200, "text/html; charset=utf-8")
    }
    linked = set()
    for path in paths:
        for link in re.findall(r'<a href="(?!https?:)([^"]*)"', answers[path].body.decode()):
            target, anchor = urldefrag(urljoin(f"/prefix{path}", link))
            linked.add(target := target.removeprefix("/prefix"))
            assert not link.startswith("/") and (not anchor or f'id="{anchor}"'.encode() in answers[target].body)
    assert linked == answers.keys()

    assert exporter.get("/docs/runbooks/").body == answers[paths[0]].body
    assert exporter.get("/docs/runbooks").getheader("Location") == "runbooks/"
    for path in ("nothing.md", "../commands.md", "gpu_lost", '"'):
        assert exporter.get(f"/docs/runbooks/{path}").status == 404


def test_a_stalled_disk_holds_only_the_runbooks_and_only_one_thread(tmp_path, monkeypatch):
    content = runbook_pages.RENDERED.read_bytes()
    os.mkfifo(stalled := tmp_path / "stalled")
    monkeypatch.setattr(runbook_pages, "RENDERED", stalled)

    async def ask():
        pages = runbook_pages.RunbookPages()
        impatient, *others = [asyncio.create_task(pages.answer("/docs/runbooks/gpu_lost.md")) for _ in range(3)]
        await asyncio.sleep(0)
        impatient.cancel()
        stalled.write_bytes(content)  # once, so only one reader could get it all
        statuses = [answer.status for answer in await asyncio.gather(*others)]
        stalled.unlink()
        return [*statuses, (await pages.answer("/docs/runbooks/")).status]

    assert asyncio.run(ask()) == [200, 200, 503]
