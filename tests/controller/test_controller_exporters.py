"""How the controller polls exporters, and what it makes of bad answers."""

import argparse
import asyncio
import contextlib
import gzip
import json
import ssl

import bcrypt
import pytest
import trustme
from controller_world import START, World, gpu, status

from daemon_process import free_port
from gpu_health.kubernetes import reading, start
from gpu_health.kubernetes.exporters import LARGEST_DOCUMENT, Credentials, ExporterClient, ExporterPoller, NoAnswer
from gpu_health.kubernetes.objects import Pod


def pod_at(port):
    return Pod("ns", "exporter", "uid", 1, "n", 0, address=("127.0.0.1", port))


def plain_client(timeout=20):
    return ExporterClient("http", "", lambda: Credentials(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ""), timeout)


def response(body, code=200, header=b"Server: test"):
    return b"HTTP/1.1 %d X\r\n%s\r\nContent-Length: %d\r\n\r\n%s" % (code, header, len(body), body)


def document(**more):
    return json.dumps(status(gpu(0, "gpu_lost")) | more).encode()


@contextlib.asynccontextmanager
async def exporter(answer):
    """Gives a pod whose server sends `answer(target)`. It keeps the connection open, unless that answer is None."""

    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            if (data := answer((await reader.readuntil(b"\r\n\r\n")).split()[1])) is not None:
                writer.write(data)
                await reader.read()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield pod_at(server.sockets[0].getsockname()[1])


def poll(answer, timeout=20, silence=0):
    async def poll_once():
        async with exporter(answer) as pod:
            return await ExporterPoller(plain_client(timeout), silence).poll("n", pod)

    return asyncio.run(poll_once())


BAD_ANSWERS = {
    "disconnected": None,
    "HTTP status 401": response(b"Unauthorized.", 401),
    "HTTP status 302": response(b"", 302, b"Location: /status.json"),
    "not a document of gpu-health-exporter": response(b"<html>"),
    "missing required field": response(b"{}"),
    "month must be": response(document(time="2026-13-01T00:00:00Z")),
    "another node, other": response(document(node="other")),
    "larger than 4 MiB": response(b" " * (LARGEST_DOCUMENT + 1)),
    "is compressed": response(gzip.compress(document() + b" " * LARGEST_DOCUMENT), header=b"Content-Encoding: gzip"),
}


@pytest.mark.parametrize("cause", BAD_ANSWERS)
def test_a_bad_answer_is_no_verdict(cause):
    condition = poll(lambda _: BAD_ANSWERS[cause])
    assert (condition.status, condition.reason) == ("Unknown", "ExporterUnreachable")
    assert cause in condition.message


@pytest.mark.parametrize("sent", [b"", response(document())[:-1]], ids=["nothing", "an unfinished body"])
def test_the_deadline_covers_the_whole_request(sent):
    assert "no answer within" in poll(lambda _: sent, timeout=0.05).message


def test_a_closed_port_is_named_as_the_cause():
    with pytest.raises(NoAnswer, match=r"^Connection refused$"):
        asyncio.run(plain_client().status(pod_at(free_port())))


def test_a_proxy_in_the_environment_is_not_used(monkeypatch):
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert poll(lambda _: response(document())).status["fit"] is False


def test_silent_exporters_delay_no_other():
    async def poll_all():
        client = plain_client(timeout=60)
        async with exporter(lambda _: b"") as silent, exporter(lambda _: response(document())) as answering:
            waiting = [asyncio.create_task(client.status(silent)) for _ in range(120)]  # more than a usual pool holds
            await asyncio.create_task(client.status(answering))
            still_waiting = sum(task.cancel() for task in waiting)
            await asyncio.wait(waiting)
            return still_waiting

    assert asyncio.run(poll_all()) == 120


@pytest.mark.parametrize("code", [404, 503])
def test_the_verdict_does_without_a_history(code):
    polled = poll(lambda target: response(document()) if target == b"/status.json" else response(b"No.", code))
    assert [fault.reason for fault in reading.faults_in(polled.status)] == ["gpu_lost"]


@pytest.mark.parametrize("is_tainted", [False, True])
def test_an_exporter_that_does_not_give_fit_must_be_upgraded_and_changes_no_taint(is_tainted):
    sick, repaired = gpu(0, "xid_fault"), gpu(0, passed=START + 15)
    world = World()
    world.sees(sick if is_tainted else repaired)
    old = status(repaired if is_tainted else sick, time=START + 20)
    del old["fit"]
    for condition in old["gpus"][0]["conditions"]:
        del condition["makes_unfit"]

    assert world.step(poll(lambda _: response(json.dumps(old).encode()), silence=60)) == []
    assert (world.says, world.is_tainted) == ("Unknown ExporterTooOld", is_tainted)
    assert "Upgrade the exporter" in world.node.condition.message


def test_it_reads_the_real_daemon_with_a_certificate_and_a_login_that_are_renewed(node, tmp_path, monkeypatch):
    authority, (ca, own, client, login) = trustme.CA(), (tmp_path / name for name in ("ca", "own", "client", "login"))
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("exporters.example").private_key_and_cert_chain_pem.write_to_path(own)
    tls = {"cert_file": own, "key_file": own, "client_ca_file": ca, "client_auth_type": "RequireAndVerifyClientCert"}
    users = {"controller": bcrypt.hashpw(b"word", bcrypt.gensalt(4)).decode()}
    (tmp_path / "web.yml").write_text(json.dumps({"tls_server_config": tls, "basic_auth_users": users}, default=str))
    pod = pod_at(node.start(f"--web.config.file={tmp_path}/web.yml", ready=False).port)

    def ask(name="exporters.example"):
        answer = asyncio.run(ExporterClient("https", name, credentials, 20).status(pod))
        return reading.why_no_verdict(answer.status, False).reason

    monkeypatch.setattr(start, "_CREDENTIALS_KEPT_FOR", 0)
    trustme.CA().issue_cert("controller").private_key_and_cert_chain_pem.write_to_path(client)
    login.write_text("controller:old\n")
    files = argparse.Namespace(ca_file=str(ca), cert_file=str(client), key_file=None, login_file=str(login))
    credentials = start._RenewedCredentials(files)
    with pytest.raises(NoAnswer) as refusal:
        ask()
    assert "HTTP status" not in str(refusal.value)
    authority.issue_cert("controller").private_key_and_cert_chain_pem.write_to_path(client)
    with pytest.raises(NoAnswer, match="401"):
        ask()
    login.write_text("controller:word\n")
    assert ask() == "Demo"
    client.write_text("half a Secret")
    assert ask() == "Demo"
    with pytest.raises(NoAnswer, match="certificate"):
        ask("other.example")
