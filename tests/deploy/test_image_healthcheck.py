"""The image's health check, which the chart's probes use too, against the real daemon."""

import contextlib
import json
import signal
import sys

import bcrypt
import pytest
import trustme
from deploying import EXPORTER, attempt, started

from daemon_process import free_port
from programs import ROOT

TLS = {"cert_file": "server.pem", "key_file": "server.pem"}
CLIENTS = TLS | {"client_ca_file": "ca.pem", "client_auth_type": "RequireAndVerifyClientCert"}
LOGINS = {"basic_auth_users": {"prometheus": bcrypt.hashpw(b"secret", bcrypt.gensalt(4)).decode()}}
WEB_CONFIGS = {
    "open": {},
    "logins": LOGINS,
    "rate limit": {"rate_limit": {"interval": "1h", "burst": 1}},
    "TLS": {"tls_server_config": TLS},
    "TLS and logins": {"tls_server_config": TLS} | LOGINS,
    "client certificates": {"tls_server_config": CLIENTS},
    "client certificates, TLS 1.2": {"tls_server_config": CLIENTS | {"max_version": "TLS12"}},
}


def check(port, *path):
    address = {"GPU_HEALTH_WEB_LISTEN_ADDRESS": f":{port}"}
    return attempt(sys.executable, "-IS", ROOT / "packaging/image/healthcheck", *path, env=address)


@contextlib.contextmanager
def daemon(folder, web_config):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("node1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    (folder / "web.yml").write_text(json.dumps(web_config))
    port = free_port()
    command = [
        EXPORTER,
        f"--web.listen-address=127.0.0.1:{port}",
        f"--web.config.file={folder / 'web.yml'}",
        f"--state.dir={folder / 'state'}",
        f"--kmsg.path={folder / 'kmsg'}",
        "--probe.interval=0",
    ]
    with started(command, folder / "log", port) as server:
        server.until(lambda: "listening" in server.log.read_text(), "the exporter")
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("name", WEB_CONFIGS)
def test_it_passes_whatever_guards_the_port(tmp_path, name):
    with daemon(tmp_path, WEB_CONFIGS[name]) as server:
        checks = [check(server.port) for _ in range(2)]
        assert [(each.returncode, each.stderr) for each in checks] == [(0, "")] * 2


def test_it_fails_when_the_port_is_open_but_the_exporter_is_stuck(tmp_path):
    with daemon(tmp_path, WEB_CONFIGS["client certificates"]) as server:
        server.process.send_signal(signal.SIGSTOP)
        result = check(server.port)
    assert (result.returncode, result.stderr) == (1, "/-/healthy: timed out\n")


def test_it_heeds_the_status_over_tls(tmp_path):
    with daemon(tmp_path, WEB_CONFIGS["TLS"]) as server:
        result = check(server.port, "/absent")
    assert (result.returncode, result.stderr) == (1, "/absent: HTTP 404\n")
