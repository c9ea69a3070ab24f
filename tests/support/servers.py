"""Real Prometheus and Alertmanager, and a webhook for them to call, all on loopback.

with prometheus(tmp_path, [exporter.port], rules=RULES) as server:
    server.query('gpu_state{state="ready"} == 1')
"""

import contextlib
import json
import subprocess
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import NamedTuple

from daemon_process import free_port
from programs import ROOT, need

RULES = sorted((ROOT / "prometheus").glob("*.rules.yml"))
PATIENCE = 60  # seconds; only a failing test waits this long


class Sample(NamedTuple):
    labels: dict[str, str]
    value: float


class Server:
    def __init__(self, process, port, log):
        self.process, self.port, self.log = process, port, log
        self.url = f"http://127.0.0.1:{port}"

    def answers(self):
        try:
            with urllib.request.urlopen(f"{self.url}/-/ready", timeout=PATIENCE):
                return True
        except OSError:
            return False

    def until(self, read, what):
        """The first true result of `read`."""
        deadline = time.monotonic() + PATIENCE
        while not (result := read()):
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, f"still waiting for {what}\n{self.log.read_text()[-2000:]}"
            time.sleep(0.1)
        return result


class Prometheus(Server):
    def api(self, path, **form):
        """The data of an answer from /api/v1/. A refused query fails the test with Prometheus's own words."""
        body = urllib.parse.urlencode(form).encode() or None
        try:
            with urllib.request.urlopen(f"{self.url}/api/v1/{path}", body, PATIENCE) as response:
                return json.load(response)["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{form}: {error.read().decode()}") from None

    def query(self, expression, **form):
        """The samples of an instant query."""
        data = self.api("query", query=expression, **form)
        if data["resultType"] == "scalar":
            return [Sample({}, float(data["result"][1]))]
        return [Sample(each["metric"], float(each["value"][1])) for each in data["result"]]

    def wait_for(self, expression):
        """The query's samples, once it has any."""
        return self.until(lambda: self.query(expression), expression)


@contextlib.contextmanager
def _serve(kind, program, folder, config, flags):
    path, log, port = folder / f"{program}.yml", folder / f"{program}.log", free_port()
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(config))
    command = [need(program), f"--config.file={path}", f"--web.listen-address=127.0.0.1:{port}", *flags]
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        server = kind(process, port, log)
        server.until(server.answers, program)
        yield server
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def prometheus(
    folder, targets=(), *, rules=(), scrape=None, config=None, flags=(), interval="1s", program="prometheus"
):
    """Prometheus with its data in `folder`/data, once it has tried to scrape each target.

    `targets` are ports on loopback. `scrape` adds to their scrape config, and `config` to the top level.
    `program` is "prometheus3" for version 3.
    """
    folder = Path(folder)
    job = {"job_name": "test", "static_configs": [{"targets": [f"127.0.0.1:{port}" for port in targets]}]}
    extra = dict(config or {})
    whole = {
        "global": {"scrape_interval": interval, "evaluation_interval": interval} | extra.pop("global", {}),
        "rule_files": [str(path) for path in rules],
        "scrape_configs": [job | (scrape or {})],
    }
    flags = [f"--storage.tsdb.path={folder / 'data'}", *flags]
    with _serve(Prometheus, program, folder, whole | extra, flags) as server:
        if targets:
            server.wait_for(f"count(up) >= {len(targets)}")
        yield server


def alertmanager(folder, config):
    """Alertmanager with that configuration, and no cluster."""
    flags = [f"--storage.path={folder / 'alertmanager'}", "--cluster.listen-address="]
    return _serve(Server, "prometheus-alertmanager", folder, config, flags)


class Webhook(NamedTuple):
    url: str
    calls: list  # of (path, Alertmanager's message), in order of arrival


@contextlib.contextmanager
def webhook():
    calls = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            calls.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield Webhook(f"http://127.0.0.1:{server.server_port}", calls)
        finally:
            server.shutdown()
