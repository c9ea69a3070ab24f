"""The command's settings, start and stop. tests/deploy/ runs the command against a real API server."""

import json
import re
import sys

import pytest

from daemon_process import free_port
from gpu_health.cli import main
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
        ("--taint.key=nvidia.com/gpu", "a key of your own"),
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
