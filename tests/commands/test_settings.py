"""Flags, variables and the config file, as people type and save them."""

import json
import re
import socket

import pytest

from gpu_health.common.errors import BadSetting
from gpu_health.config import loading
from gpu_health.config.arguments import Parser
from gpu_health.config.settings import Settings
from programs import ROOT
from rig import run

BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{name}: &{name} [{', '.join(['*' + chr(ord(name) - 1)] * 9)}]\n" for name in "bcdefghij"
)


@pytest.fixture
def load(tmp_path):
    def load(*flags, file=None, **variables):
        parser = Parser("check")
        loading.add_flags(parser)
        if file is not None:
            (tmp_path / "config.yml").write_bytes(file if isinstance(file, bytes) else file.encode())
            flags = (*flags, f"--config.file={tmp_path / 'config.yml'}")
        return loading.load(parser.parse_args(flags), variables)

    return load


def test_flags_beat_variables_which_beat_the_file(load, tmp_path):
    settings = load(
        "--poll.interval=1h30m",
        "--no-probe.in-use",
        file="poll: {interval: 1s, timeout: 2s}\nprobe: {settle: 500ms, in_use: yes}\nstate.dir: state",
        GPU_HEALTH_POLL_INTERVAL="3s",
        GPU_HEALTH_POLL_TIMEOUT="4",
        GPU_HEALTH_XID_SEVERITY="109=warning,13=critical",
        GPU_HEALTH_EXPORTER_SERVICE_HOST="set by Kubernetes",
    )
    assert (settings.poll_interval, settings.poll_timeout, settings.probe_settle) == (5400, 4, 0.5)
    assert (settings.probe_in_use, settings.state_dir) == (False, tmp_path / "state")
    assert settings.xid_severity == {109: "warning", 13: "critical"}


CLEAN = "expect:\n  gpus: 8\n  mig: disabled\nprobe:\n  in-use: true\nxid:\n  severity:\n    109: warning\n"


@pytest.mark.parametrize(
    "file",
    [
        "\ufeff# saved on Windows\r\n" + CLEAN.replace("\n", "\r\n"),
        "# caf\xe9\n".encode() + CLEAN.encode(),
        CLEAN.replace("  ", "\t"),
        CLEAN.replace(" ", "\xa0"),
        f"---\n{CLEAN}poll:\nlog: {{}}\nexpect.nvlinks:\n---\n",
        "Expect: {GPUs: '08', MIG: Off}\nPROBE_IN_USE: 'Yes'\nxid.severity: [109 = Warning]\n",
        CLEAN.replace("xid:\n  severity:\n    109", "xid.severity.109"),
        '--expect.gpus: "8"\n--expect.mig: DISABLED\n--probe.in-use: on\n--xid.severity: 109=warning\n',
    ],
)
def test_file_as_people_save_it(load, file):
    assert load(file=file) == load(file=CLEAN) != load()


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("poll: {intervall: 5s}", "poll.intervall is not a setting; did you mean poll.interval"),
        ("probe:\n  timeout: long", "probe.timeout: expected a duration"),
        ("poll: 5s", "poll is a section"),
        ("demo: true\npoll: [\n", "line 3"),
        ("demo: true\ndemo: false", "line 2: demo is given twice"),
        ("poll.interval: 1s\npoll: {interval: 2s}", "poll.interval is given twice"),
        ("poll.interval:5s", "space after the colon"),
        ("condition.effect: {gpu_lots: notice}", "did you mean gpu_lost"),
        ("expect.gpus: [1, 2]", "expect.gpus"),
        ("#" * 2**20 + "\n", "1 MiB"),
        (BOMB, "expands past"),
        ("a: &a [*a]", "expands past"),
        ("[" * 100_000, "expands past"),
        ("a: \0", "line 1"),
        (CLEAN.encode("utf-16"), "line 1: it is not UTF-8"),
        (b"demo: true\n# caf\xe9\n", "line 2: it is not UTF-8"),
        (r'a: "\U99999999"', "out of range"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_file(load, file, words):
    with pytest.raises(BadSetting, match=words):
        load(file=file)


def test_example_names_every_setting_and_its_true_default(load):
    example = (ROOT / "examples/config.yml").read_text()
    assert load(file=example) == Settings()
    uncommented = load(file=re.sub(r"(?m)^# ", "", example))
    assert uncommented.model_fields_set == Settings.model_fields.keys()
    for name, setting in loading.SETTINGS.items():
        assert setting.default in (None, {}) or getattr(uncommented, name) == getattr(Settings(), name)


@pytest.mark.parametrize(
    ("flag", "variable", "words"),
    [
        ("--poll.interval=0", "", "--poll.interval"),
        ("--poll.timeout=nan", "", "--poll.timeout"),
        ("--web.listen-address=:99999", "", "--web.listen-address"),
        ("--xid.severity=109", "", "--xid.severity"),
        ("--pol.interval=5s", "", "did you mean --poll.interval"),
        ("chek", "", "did you mean check"),
        ("--config.file=/no/such.yml", "", "/no/such.yml"),
        ("--web.config.file=/no/such.yml", "", "/no/such.yml"),
        ("--demo", "GPU_HEALTH_POLL_INTERVAL", "GPU_HEALTH_POLL_INTERVAL"),
        ("--demo", "GPU_HEALTH_POL_INTERVAL", "did you mean GPU_HEALTH_POLL_INTERVAL"),
    ],
)
def test_bad_setting_exits_2_with_one_line(flag, variable, words):
    done = run(flag, "--config.check", env={variable: "soon"} if variable else {})
    assert (done.returncode, done.stderr.count("\n"), words in done.stderr) == (2, 1, True)


def test_config_check_passes_good_settings():
    assert run("--config.check", f"--config.file={ROOT / 'examples/config.yml'}").returncode == 0


def test_json_logs_and_notices_to_systemd(node):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("")  # the kernel picks an abstract name
        systemd.settimeout(30)
        node.fail(None, nvml="hang")  # neither notice may wait for the driver
        variables = {"NOTIFY_SOCKET": "@" + systemd.getsockname()[1:].decode(), "WATCHDOG_USEC": "300000"}
        exporter = node.start("--log.format=JSON", env=variables, ready=False)
        assert [systemd.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
        exporter.process.terminate()
        while (notice := systemd.recv(99)) == b"WATCHDOG=1":
            pass
        assert (notice, exporter.process.wait(30)) == (b"STOPPING=1", 0)
    assert [json.loads(line)["msg"] for line in exporter.log.read_text().splitlines()][-1] == "stopping"
