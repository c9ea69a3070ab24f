"""The hooks' settings file, as people type it."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_health.slurm import settings
from gpu_health.slurm.exporter import load_daemon_settings
from rig import run
from slurm_site import HOOKS


def test_the_example_file_shows_every_default(tmp_path, monkeypatch):
    (tmp_path / "config.yml").touch()
    example = (HOOKS / "slurm-hooks.conf").read_text().replace(str(settings.FOLDER), str(tmp_path))
    monkeypatch.setattr(settings, "FOLDER", tmp_path)
    lines = re.findall(r"^#(\S.*)", example, re.MULTILINE)
    (tmp_path / "slurm-hooks.conf").write_text("\n".join(lines))
    assert settings.load(None) == (settings.HookSettings(), [])
    assert len(lines) == len(vars(settings.HookSettings()).keys() - {"knows_when_to_resume"})


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("resume = false", "resume", False),
        ("Resume=No  # the admin's job", "resume", False),
        ("ACCEPT_DEMO: 'On'", "accept_demo", True),
        ("numbering = PCI", "numbering", ("pci",)),
        ("numbering = device_files", "numbering", ("device-files",)),
        ("numbering = either", "numbering", ("either",)),
        ('numbering = "/dev/nvidia2 /dev/nvidia3"', "numbering", ("/dev/nvidia2", "/dev/nvidia3")),
        ("numbering = /dev/nvidia[2-3],/dev/nvidia0", "numbering", ("/dev/nvidia2", "/dev/nvidia3", "/dev/nvidia0")),
        ("numbering = 00000000:1A:00.0, 2a:00", "numbering", ("0000:1a:00.0", "0000:2a:00.0")),
        ('fail-on = "degraded exclusive-held"', "fail_on", ("degraded", "exclusive_held")),
        ('fail-on = ["Degraded", "busy"]', "fail_on", ("degraded", "busy")),
        ('daemon-flags = "--expect.gpus=8 --demo"', "daemon_flags", ("--expect.gpus=8", "--demo")),
        ('daemon-flags = "--expect.gpus 8"', "daemon_flags", ("--expect.gpus", "8")),
        ('daemon-flags = "--state.dir=/my state"', "daemon_flags", ("--state.dir=/my state",)),
        ('daemon-flags = ""', "daemon_flags", ()),
        ("boot-grace = 5m", "boot_grace", 300),
        ("boot-grace = 9000000000", "boot_grace", 9e9),
        ("drain-limit = 2.5 %", "drain_limit", 0.025),
        ("prolog-timeout = auto", "prolog_timeout", None),
        ("url = none", "url", ""),
        ("url = https://localhost:9723", "url", "https://localhost:9723"),
    ],
)
def test_a_line_is_read_as_it_was_meant(line, name, value):
    read, mistakes = settings.parse(line)
    assert (getattr(read, name), mistakes) == (value, [])


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("resume = maybe", "resume: expected yes or no"),
        ("numbering = nvml", "numbering: expected auto, either"),
        ("numbering = /dev/nvidia[0-999999999]", "numbering: it expands to more than the limit"),
        ("numbering = /dev/nvidia0,/dev/nvidia[3-1]", "numbering: expected rising numbers"),
        ("numbring = pci", "numbring: not a setting; did you mean numbering?"),
        ("fail-on = degarded", "fail-on: 'degarded' is not a state or a reason; did you mean degraded?"),
        ("boot-grace = soon", "boot-grace: expected a number of seconds"),
        ("drain-limit = 3", "drain-limit: expected a share above 0%"),
        ("exporter =", "exporter: expected a value"),
        ("url = 'open", "url: No closing quotation"),
        ("some words", "some: expected KEY = VALUE"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_the_other_lines_count(line, said):
    read, (mistake,) = settings.parse(f"# a comment\n{line}\nheld-wait = 1\n")
    assert mistake.startswith(f"2: {said}")
    assert read.held_wait == 1


NO_RESUME = {"knows_when_to_resume": False}


@pytest.mark.parametrize(
    ("line", "assumed"),
    [
        ("boot-grace = soon", {}),
        ("colour = blue", {}),
        ("drain-limit = most", {}),
        ("numbering = nvml", {"numbering": (settings.UNKNOWN_NUMBERING,)}),
        ("dry-run = ye", {"dry_run": True}),
        ("dryrun = yes", {"dry_run": True}),
        ("dry-run yes", {"dry_run": True}),
        ("dryrun = no", {}),
        ("resum = no", NO_RESUME),
        ("resum = yes", {}),
        ("require-pass = 'qualify", NO_RESUME),
        ("fail-on = degarded", NO_RESUME),
    ],
)
def test_a_key_with_a_mistake_has_its_default_only_where_that_is_safe(line, assumed):
    assert settings.parse(line)[0] == settings.HookSettings(**assumed)


def test_a_file_that_cannot_be_read_gives_the_defaults_but_no_resume(tmp_path):
    file = tmp_path / "absent"
    assert settings.load(file) == (settings.HookSettings(**NO_RESUME), [f"{file}: No such file or directory"])


def test_a_mistake_in_the_daemons_settings_leaves_its_other_settings_in_force(tmp_path):
    (file := tmp_path / "config.yml").write_text("state.dir: /srv/gpu\npol.interval: 1s\nexpect: {gpus: many}\n")
    flags = ["--no-such-flag", "x", "--probe.timeout", "--fault.hold", "1m", "--help", f"--config.file={file}"]
    loaded = load_daemon_settings(flags)
    assert (str(loaded.settings.state_path), loaded.settings.fault_hold, loaded.settings.expect_gpus) == (
        "/srv/gpu",
        60,
        None,
    )
    assert loaded.mistake.startswith("daemon-flags: ")


def test_a_file_from_windows_works_and_a_huge_one_is_refused(tmp_path):
    (file := tmp_path / "file").write_bytes(b"\xef\xbb\xbfresume = no # \xe9t\xe9\r\n# caf\xe9\r\n")
    assert settings.load(file) == (settings.HookSettings(resume=False), [])
    file.write_text("#" * 70000)
    assert settings.load(file)[1] == [f"{file}: larger than 64 KiB"]


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_a_value_that_is_not_utf_8_is_a_mistake_that_says_so(tmp_path, encoding):
    (file := tmp_path / "file").write_text("slurm-conf = /caf\xe9/slurm.conf\n", encoding=encoding)
    first = settings.load(file)[1][0]
    assert first.startswith(f"{file}:") and first.endswith("save the file as UTF-8")


@given(st.sampled_from(sorted(vars(settings.HookSettings()))), st.text("ab01 ,-[]'\"\\#:./é\0", max_size=12))
def test_any_value_is_taken_or_gives_one_printable_line(key, value):
    _, mistakes = settings.parse(f"{key} = {value}")
    assert len(mistakes) <= 1 and all(
        mistake.startswith(f"1: {key}: ") and mistake.isprintable() for mistake in mistakes
    )


def test_the_check_command_names_every_mistake(tmp_path):
    for program in ("gpu-health-exporter", "scontrol", "sinfo"):
        (tmp_path / program).touch(0o755)
    (file := tmp_path / "file").write_text(f"path = {tmp_path}\nurl =\n")
    done = run("slurm", "check-settings", file, env={"SLURM_CONF": f"{tmp_path}/none"})
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, f"{file} is valid.")

    file.write_text(f"path = {tmp_path}\nresume = maybe\nurl =\ndaemon-flags = --expect.gpu=8\nexporter = nothing\n")
    done = run("slurm", "check-settings", file)
    assert done.returncode == 2
    for said in (f"{file}:2: resume", "daemon-flags: --expect.gpu is not a flag", "no program 'nothing'"):
        assert said in done.stderr
