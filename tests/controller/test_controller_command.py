"""The command's settings, and how it reads exporters. tests/deploy/ has it on a real API server."""

import argparse
import asyncio
import json
import re
import ssl
import sys

import bcrypt
import pytest
import trustme
from controller_world import gpu, status

from daemon_process import free_port
from gpu_health.cli import main
from gpu_health.kubernetes import reading, start
from gpu_health.kubernetes.exporters import LARGEST_DOCUMENT, Credentials, Exporters, Lookout, NoAnswer
from gpu_health.kubernetes.objects import Pod
from gpu_health.kubernetes.routes import METRICS
from programs import ROOT
from rig import Exporter


def complaint(capsys, *flags):
    assert main(["kubernetes", *flags]) == 2
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--taint.limit=10", "such as 10%"),
        ("--taint.limit=0%", "above 0%"),
        ("--taint.key=nvidia.com/gpu", "tolerations for those unasked"),
        ("--taint.key=a/b/c", "expected a key"),
        ("--taint.repairers=(", "regular expression"),
        ("--namespace=A/b", "lower-case"),
        ("--exporters.interval=0", "more than 0s"),
        ("--url.ca-file=ca", "--url.scheme=https"),
        ("--demo", "--dry-run"),
    ],
)
def test_a_bad_setting_is_named(capsys, tmp_path, flag, said):
    assert said in complaint(capsys, flag, f"--kubeconfig={tmp_path}/none")


def test_without_the_extra_it_says_what_to_install(capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "lightkube", None)
    assert "pip install '.[controller]'" in complaint(capsys, f"--kubeconfig={tmp_path}/none")


@pytest.mark.parametrize("text", [None, "", "[", "a: b", "clusters: 3"])
def test_a_bad_kubeconfig_is_one_line(capsys, tmp_path, text):
    if text is not None:
        (tmp_path / "config").write_text(text)
    assert re.fullmatch(r".*--kubeconfig: .*\n", complaint(capsys, f"--kubeconfig={tmp_path}/config"))


def pod_at(port):
    return Pod("ns", "exporter", "uid", 1, "n", 0, address=("127.0.0.1", port))


def look_at(answer, timeout=20):
    """One look at a server that gives each request that answer."""

    async def serve(reader, writer):
        if body := answer((await reader.readuntil(b"\r\n\r\n")).split()[1]):
            code, text = body
            writer.write(b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%s" % (code, len(text), text))
        await asyncio.gather(reader.read(), return_exceptions=True)
        writer.close()

    async def look():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            exporters = Exporters("http", "", lambda: Credentials(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ""), timeout)
            return await Lookout(exporters, silence=0).look("n", pod_at(server.sockets[0].getsockname()[1]))

    return asyncio.run(look())


def document(**more):
    return json.dumps(status(gpu(0, "gpu_lost")) | more).encode()


ANSWERS = {
    "no answer within": None,
    "it answers 401": (401, b"Unauthorized."),
    "not this exporter's": (200, b"<html>"),
    "missing required field": (200, b"{}"),
    "month must be": (200, document(time="2026-13-01T00:00:00Z")),
    "speaks for the node other": (200, document(node="other")),
    "over 4 MiB": (200, b" " * (LARGEST_DOCUMENT + 1)),
}


@pytest.mark.parametrize("said", ANSWERS)
def test_a_bad_answer_is_no_verdict(said):
    look = look_at(lambda _: ANSWERS[said], timeout=20 if ANSWERS[said] else 0.05)
    assert (look.status, look.reason) == ("Unknown", "ExporterUnreachable")
    assert said in look.message


@pytest.mark.parametrize("code", [404, 503])
def test_the_verdict_does_without_a_history(code):
    look = look_at(lambda target: (200, document()) if target == b"/status.json" else (code, b"No."))
    assert [fault.reason for fault in reading.faults(look.status)] == ["gpu_lost"]


def test_it_reads_the_real_daemon_with_a_certificate_and_a_login_that_are_renewed(node, tmp_path, monkeypatch):
    authority, (ca, own, client, login) = trustme.CA(), (tmp_path / name for name in ("ca", "own", "client", "login"))
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("exporters.example").private_key_and_cert_chain_pem.write_to_path(own)
    tls = {"cert_file": own, "key_file": own, "client_ca_file": ca, "client_auth_type": "RequireAndVerifyClientCert"}
    users = {"controller": bcrypt.hashpw(b"word", bcrypt.gensalt(4)).decode()}
    (tmp_path / "web.yml").write_text(json.dumps({"tls_server_config": tls, "basic_auth_users": users}, default=str))
    pod = pod_at(node.start(f"--web.config.file={tmp_path}/web.yml", ready=False).port)

    def ask(name="exporters.example"):
        answer = asyncio.run(Exporters("https", name, credentials, 20).status(pod))
        return reading.why_no_verdict(answer.status, False).reason

    monkeypatch.setattr(start, "_CREDENTIALS_KEPT_FOR", 0)
    trustme.CA().issue_cert("controller").private_key_and_cert_chain_pem.write_to_path(client)
    login.write_text("controller:old\n")
    files = argparse.Namespace(ca_file=str(ca), cert_file=str(client), key_file=None, login_file=str(login))
    credentials = start._RenewedCredentials(files)
    with pytest.raises(NoAnswer) as refusal:
        ask()
    assert refusal.value.code is None
    authority.issue_cert("controller").private_key_and_cert_chain_pem.write_to_path(client)
    with pytest.raises(NoAnswer, match="401"):
        ask()
    login.write_text("controller:word\n")
    assert ask() == "Demo"
    client.write_text("half a Secret")
    assert ask() == "Demo"
    with pytest.raises(NoAnswer, match="certificate"):
        ask("other.example")


def test_it_serves_and_waits_while_the_api_server_is_away(tmp_path):
    config = {
        "clusters": [{"name": "a", "cluster": {"server": f"http://127.0.0.1:{free_port()}"}}],
        "users": [{"name": "a", "user": {"token": "a"}}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "current-context": "a",
    }
    (tmp_path / "config").write_text(json.dumps(config))
    command = [sys.executable, "-m", "gpu_health", "kubernetes", f"--kubeconfig={tmp_path}/config"]
    controller = Exporter(command, tmp_path / "log")
    try:
        controller.wait_for_port()
        assert [controller.get(path).status for path in ("/-/healthy", "/-/ready", "/")] == [200, 503, 404]
        assert controller.value("gpu_controller_api_up") == 0
        assert controller.stop() == 0
    finally:
        controller.destroy()
    assert "Traceback" not in controller.log.read_text()


def test_the_docs_list_its_metrics():
    assert re.findall(r"(?m)^\| `(gpu_controller_\w+)`", (ROOT / "docs/controller.md").read_text()) == list(METRICS)
