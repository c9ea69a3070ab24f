"""What `slurm/run-hook` reads by itself must agree with what the exporter reads."""

import re
import subprocess

import pytest

from gpu_health.config import loading
from gpu_health.config.arguments import Parser
from gpu_health.slurm import settings, time_limits
from gpu_health.sources import slurm_hooks
from rig import PATIENCE
from slurm_site import HOOKS


@pytest.mark.parametrize(
    ("flags", "config"),
    [
        ("--config.file={here}/config.yml", "state.dir: {here}/my state"),
        ("--config.file {here}/config.yml", "poll:\n  interval: 5s\nstate:\n  # moved\n\n  dir: '{here}/my state'\n"),
        ('"--expect.gpus=8 --config.file={here}/config.yml"', '\ufeffstate:\r\n  dir: "my state" # it\'s here\r\n'),
        ("--config.file={here}/config.yml", "state: {{dir: my state}}\nowners:\n  job-mapping:\n    dir: /jobs\n"),
        ("--config.file={here}/config.yml --state.dir '{here}/my state'", "state.dir: elsewhere\n"),
        ('"--state.dir={here}/my state"', ""),
    ],
)
def test_an_exporter_that_fails_is_reported_in_the_folder_that_the_daemon_uses(tmp_path, flags, config):
    (folder := tmp_path / "my state").mkdir()
    (tmp_path / "config.yml").write_text(config.format(here=tmp_path), encoding="utf-8")
    (file := tmp_path / "hooks").write_text(f"exporter = false\ndaemon-flags = {flags.format(here=tmp_path)}")
    loading.add_flags(parser := Parser("slurm"), shown=False)
    assert loading.load(parser.parse_args(settings.load(file)[0].daemon_flags)).state_path == folder

    subprocess.run([HOOKS / "healthcheck", file], env={}, check=True, timeout=PATIENCE)
    assert (folder / slurm_hooks.file_name("healthcheck")).read_text().startswith(slurm_hooks.NOT_STARTED)


def test_the_script_has_the_same_defaults_as_the_exporter():
    script, defaults = (HOOKS / "run-hook").read_text(), settings.HookSettings()
    times = {("_".join(name), float(value)) for *name, value in re.findall(r"seconds '(\w+)\[-_](\w+)' (\d+)", script)}
    same = {(name, getattr(defaults, name)) for name in ("leftover_wait", "check_timeout")}
    assert times == same | {("prolog_timeout", time_limits.LONGEST_PROLOG)}
    assert f"default_path={defaults.path}\n" in script
