"""TLS, client certificates and logins."""

import base64
import contextlib
import http.client
import json
import select
import shutil
import socket
import ssl

import bcrypt
import pytest
import trustme

from gpu_health.common.errors import BadSetting
from gpu_health.web.guarded import GuardedAccess
from programs import ROOT
from rig import becomes, run
from servers import prometheus

TLS = {"cert_file": "server.crt", "key_file": "server.key"}
CLIENTS = {"client_auth_type": "RequireAndVerifyClientCert", "client_ca_file": "ca.crt"}


def users(cost=4):
    return {"prometheus": bcrypt.hashpw(b"open", bcrypt.gensalt(cost)).decode().replace("$2b$", "$2y$")}


class Site:
    """A folder with a CA, certificates and a web config."""

    def __init__(self, folder):
        self.folder, self.file = folder, folder / "web.yml"
        self.renew()

    def renew(self):
        self.authority = trustme.CA()
        self.authority.cert_pem.write_to_path(self.folder / "ca.crt")
        for name, host in (("server", "127.0.0.1"), ("client", "scraper.test"), ("other", "other.test")):
            certificate = self.authority.issue_cert(host)
            certificate.cert_chain_pems[0].write_to_path(self.folder / f"{name}.crt")
            certificate.private_key_pem.write_to_path(self.folder / f"{name}.key")

    def write(self, **sections):
        self.file.write_text(json.dumps(sections))
        return f"--web.config.file={self.file}"

    def get(self, exporter, path="/metrics", login=None, certificate=None):
        context = ssl.create_default_context()
        self.authority.configure_trust(context)
        if certificate:
            context.load_cert_chain(self.folder / f"{certificate}.crt", self.folder / f"{certificate}.key")
        connection = http.client.HTTPSConnection("127.0.0.1", exporter.port, context=context, timeout=30)
        with contextlib.closing(connection), contextlib.suppress(ssl.SSLError, ConnectionError):
            connection.request("GET", path, headers=authorization(login) if login else {})
            return connection.getresponse().status
        return "refused"


def authorization(login):
    return {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.mark.slow
def test_real_prometheus_and_check_get_in_and_nobody_else(node, site):
    tls = TLS | CLIENTS | {"client_allowed_sans": ["scraper.test"], "min_version": "TLS13"}
    exporter = node.start(site.write(tls_server_config=tls, basic_auth_users=users()), ready=False)
    files = {"ca_file": "ca.crt", "cert_file": "client.crt", "key_file": "client.key"}
    scrape = {"scheme": "https", "tls_config": files, "basic_auth": {"username": "prometheus", "password": "open"}}
    with prometheus(site.folder, [exporter.port], scrape=scrape) as server:
        server.wait_for("sum(gpu_available) == 2")

    (site.folder / "login").write_text("prometheus:open\r\n")
    flags = [f"--url.{key.replace('_', '-')}={site.folder / name}" for key, name in files.items()]
    url = f"--url=https://127.0.0.1:{exporter.port}"
    assert run("check", url, *flags, f"--url.login-file={site.folder / 'login'}").returncode == 0
    assert "401" in run("check", url, *flags).stderr
    assert "--url.ca-file" in run("check", url).stderr

    assert [site.get(exporter, login="prometheus:open", certificate=name) for name in (None, "other")] == [
        "refused"
    ] * 2
    for path in ("/", "/metrics", "/status.json", "/-/healthy", "/-/ready", "/nothing"):
        assert site.get(exporter, path, certificate="client") == 401
    for login in ("prometheus:shut", "nobody:open", "prometheus:open\0", "prometheus:" + "x" * 200, "prometheus"):
        assert site.get(exporter, login=login, certificate="client") == 401


def test_renewal_needs_no_restart_and_a_bad_file_opens_nothing(node, site):
    exporter = node.start(site.write(tls_server_config=TLS, basic_auth_users=users()), ready=False)
    with socket.create_connection(("127.0.0.1", exporter.port)):  # it never shakes hands
        site.renew()
        assert site.get(exporter, login="prometheus:open") == 200
    (site.folder / "server.key").write_text("half written")
    assert site.get(exporter, login="prometheus:open") == 200
    site.file.write_text("")
    assert (site.get(exporter), site.get(exporter, login="prometheus:open")) == (401, 200)
    becomes(lambda: "turned off only by a restart" in exporter.log.read_text(), True)


@pytest.mark.slow
def test_wrong_passwords_do_not_starve_a_scrape(node, site):
    exporter = node.start(site.write(basic_auth_users=users(cost=12)), ready=False)
    with contextlib.ExitStack() as stack:
        guessers = [stack.enter_context(socket.create_connection(("127.0.0.1", exporter.port))) for _ in range(100)]
        for number, guesser in enumerate(guessers):  # about half a minute of hashing
            header = authorization(f"prometheus:guess{number}")["Authorization"]
            guesser.sendall(f"GET /metrics HTTP/1.1\r\nHost: x\r\nAuthorization: {header}\r\n\r\n".encode())
        assert exporter.get("/metrics").status == 401  # by now they are all queued
        assert exporter.get("/metrics", authorization("prometheus:open")).status == 200
        assert len(select.select(guessers, [], [], 0)[0]) < 50  # most are still waiting


def test_headers_and_rate_limit(node, site):
    http_config = {"http2": False, "headers": {"X-Frame-Options": "deny"}}
    exporter = node.start(
        site.write(http_server_config=http_config, rate_limit={"interval": "1h", "burst": 2}), ready=False
    )
    answers = [exporter.get("/metrics") for _ in range(3)]
    assert [(each.status, each.getheader("X-Frame-Options")) for each in answers] == [(200, "deny")] * 2 + [
        (429, "deny")
    ]


def test_the_example_and_inline_keys_and_chosen_suites_work(site):
    shutil.copy(ROOT / "examples/web-config.yml", site.file)
    assert GuardedAccess(site.file).tls()
    inline = {name.removesuffix("_file"): (site.folder / file).read_text() for name, file in TLS.items()}
    suites = ["TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384", "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256"]
    site.write(tls_server_config=inline | {"cipher_suites": suites, "curve_preferences": ["CurveP384"]})
    offered = [each["name"] for each in GuardedAccess(site.file).tls().get_ciphers() if each["protocol"] == "TLSv1.2"]
    assert offered == ["ECDHE-ECDSA-AES256-GCM-SHA384", "ECDHE-RSA-CHACHA20-POLY1305"]


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"tls_server_confg": TLS}, "did you mean tls_server_config"),
        ({"tls_server_config": {"cert_file": "server.crt"}}, "key_file"),
        ({"tls_server_config": TLS | {"key_file": "client.key"}}, "its key"),
        ({"tls_server_config": TLS | {"key_file": "gone.key"}}, "gone.key"),
        ({"tls_server_config": TLS | {"client_ca_file": "ca.crt"}}, "would be ignored"),
        ({"tls_server_config": TLS | {"client_auth_type": "RequireAnyClientCert"}}, "is not supported"),
        ({"tls_server_config": TLS | {"min_version": "TLS10"}}, "min_version"),
        ({"tls_server_config": TLS | {"cipher_suites": ["TLS_RSA_WITH_RC4_128_SHA"]}}, "RC4"),
        ({"http_server_config": {"http2": True}}, "http2"),
        ({"http_server_config": {"headers": {"Server": "x"}}}, "Server"),
        ({"basic_auth_users": {"prometheus": "hunter2"}}, "bcrypt"),
        ({"basic_auth_users": "hunter2"}, "basic_auth_users"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(site, sections, words):
    site.write(**sections)
    with pytest.raises(BadSetting, match=words) as caught:
        GuardedAccess(site.file)
    assert "hunter2" not in str(caught.value)
