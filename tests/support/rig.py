"""The real program, run on a simulated node. The `node` fixture gives a `Node` with two GPUs.

node.set(1, mode="prohibited")       # see gpu_health.simulator.node for what else can be done to it
exporter = node.start()
becomes(lambda: exporter.verdict(1), "unavailable compute_prohibited")
"""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import time

from prometheus_client.parser import text_string_to_metric_families

from daemon_process import paths_of
from gpu_health.simulator.node import SimulatedNode
from processes import alive, family

QUICK = {
    "poll.interval": "200ms",
    "poll.timeout": "20s",  # a test of hangs shortens the timeouts; no other should trip over a slow machine
    "probe.interval": "1s",
    "probe.timeout": "20s",
    "probe.settle": "300ms",
}
JOB = 40001  # a pid in the simulated procfs
PATIENCE = 40


def becomes(read, expected, within=PATIENCE):
    deadline = time.monotonic() + within
    while (seen := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert seen == expected


def soon(read):
    """Waits until that is true."""
    becomes(lambda: bool(read()), True)


def environment(extra=None):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("CUDA_", "GPU_HEALTH_"))}
    return kept | (extra or {})


def run(*arguments, env=None, program=(sys.executable, "-m", "gpu_health")):
    """A command, to its end."""
    command = [*program, *map(str, arguments)]
    done = subprocess.run(command, env=environment(env), capture_output=True, text=True, timeout=2 * PATIENCE)
    assert "Traceback" not in done.stderr, done.stderr
    return done


class Exporter:
    """A running daemon."""

    def __init__(self, command, log, env=None):
        self.log = log
        if not any(each.startswith("--web.listen-address") for each in command):
            command = [*command, "--web.listen-address=127.0.0.1:0"]
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                command, env=environment(env), stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )

    def wait_for_port(self):
        def announced():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"https?://\S+:(\d+)/", self.log.read_text())

        soon(announced)
        self.port = int(announced()[1])
        self.url = f"http://127.0.0.1:{self.port}"

    def wait_until_ready(self):
        becomes(lambda: self.get("/-/ready").status, 200)

    def get(self, path, headers=None, method="GET"):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=10)) as connection:
            connection.request(method, path, headers=headers or {})
            response = connection.getresponse()
            response.body = response.read()
            return response

    def status(self):
        return json.loads(self.get("/status.json").body)

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        samples = [sample for each in families for sample in each.samples]
        assert len({(each.name, *sorted(each.labels.items())) for each in samples}) == len(samples)
        return samples

    def series(self, name, /, **labels):
        return [
            each
            for each in self.samples()
            if each.name == name and all(each.labels.get(key, "") == str(value) for key, value in labels.items())
        ]

    def value(self, name, /, **labels):
        """The sum of the matching series; None if there is none."""
        found = self.series(name, **labels)
        return sum(each.value for each in found) if found else None

    def labels(self, name, label, /, **labels):
        """That label's values on the matching series that are not 0."""
        return {each.labels.get(label, "") for each in self.series(name, **labels) if each.value}

    def verdicts(self):
        """For each GPU: its state, then its reasons in alphabetical order."""
        return [
            " ".join([gpu["state"], *sorted(each["reason"] for each in gpu["conditions"])])
            for gpu in self.status()["gpus"]
        ]

    def verdict(self, place):
        return self.verdicts()[place]

    def node_reasons(self):
        return {each["reason"] for each in self.status()["conditions"]}

    def condition(self, reason):
        document = self.status()
        conditions = (each for holder in (document, *document["gpus"]) for each in holder["conditions"])
        return next((each for each in conditions if each["reason"] == reason), None)

    def after_polls(self, count=3):
        """Lets that many more snapshots pass: for showing that something stays as it is."""
        for _ in range(count):
            before = self.value("gpu_exporter_snapshot_timestamp_seconds")
            soon(lambda: self.value("gpu_exporter_snapshot_timestamp_seconds") != before)  # noqa: B023

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(PATIENCE)

    def destroy(self):
        if self.process.poll() is None:
            for pid in family(self.process.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self.process.wait()


class Node(SimulatedNode):
    def __init__(self, folder, gpus=2):
        super().__init__(folder, gpus, journal=True)
        self.state = folder / "state"
        self.program = [sys.executable, "-m", "gpu_health.simulator", str(folder)]
        self.exporters = []
        self.process(JOB, "python")

    def paths(self):
        return paths_of(self)

    def start(self, *flags, env=None, ready=True):
        """The daemon, with quick intervals that later flags override."""
        quick = [f"--{flag}={value}" for flag, value in QUICK.items()]
        log = self.folder / f"exporter-{len(self.exporters)}.log"
        exporter = Exporter([*self.program, *self.paths(), *quick, *flags], log, env)
        self.exporters.append(exporter)
        exporter.wait_for_port()
        if ready:
            exporter.wait_until_ready()
        return exporter

    def command(self, name, *arguments, env=None):
        return run(name, *self.paths(), *arguments, env=env, program=self.program)

    def driver_users(self):
        """The living processes that have opened NVML or started CUDA."""
        return {each["pid"] for each in self.journal("nvml_open") + self.journal("cuda_init") if alive(each["pid"])}

    def close(self):
        for exporter in self.exporters:
            exporter.destroy()
        logs = [exporter.log.read_text(errors="replace") for exporter in self.exporters]
        print(*(log[-4000:] for log in logs), sep="\n")
        assert not any("Traceback" in log for log in logs)
