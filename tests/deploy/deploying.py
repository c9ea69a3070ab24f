"""What the deployment tests share: running commands, and rendering the chart."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import yaml

from processes import family
from programs import ROOT, missing, need
from servers import PATIENCE, Server

NAME = "gpu-health-exporter"
EXPORTER = Path(sys.executable).with_name(NAME)
CHART = ROOT / "helm" / NAME
RELEASED_VALUES = ROOT / "tests/data/chart-values-0.1.0.yaml"
EVERYTHING = {name: {"enabled": True} for name in ("serviceMonitor", "prometheusRule", "dashboards")}


def attempt(*command, **options):
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)


def run(*command, **options):
    """The output of a command that must succeed."""
    result = attempt(*command, **options)
    assert result.returncode == 0, f"{command}\n{result.stdout[-4000:]}{result.stderr[-4000:]}"
    return result.stdout


def contained():
    """A prefix for a command whose mounts and processes all end with it."""
    if os.geteuid() != 0:
        missing("root")
    return [need("unshare"), "--mount", "--pid", "--mount-proc", "--kill-child"]


@contextlib.contextmanager
def started(command, log, port=None, **options):
    """A running command, as a Server."""
    with log.open("wb") as output:
        words = [str(word) for word in command]
        process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options)
    try:
        yield Server(process, port, log)
    finally:
        # A child that has changed its user no longer dies with its parent.
        for pid in family(process.pid) if process.poll() is None else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        process.wait()


def metrics_with(server, text):
    """The exporter's page, once it has that text."""

    def read():
        with urllib.request.urlopen(f"{server.url}/metrics", timeout=PATIENCE) as response:
            page = response.read().decode()
        return page if text in page else None

    server.until(server.answers, "the exporter")
    return server.until(read, text)


def template(values, chart=CHART, options=()):
    return attempt(need("helm"), "template", NAME, chart, *options, "--values=-", input=json.dumps(values))


def render(values, chart=CHART, options=()):
    """The chart's objects, by kind."""
    result = template(values, chart, options)
    assert result.returncode == 0, result.stderr
    objects = {}
    for each in filter(None, yaml.safe_load_all(result.stdout)):
        objects.setdefault(each["kind"], []).append(each)
    return objects


def pod_of(objects):
    return objects["DaemonSet"][0]["spec"]["template"]["spec"]
