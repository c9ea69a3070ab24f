"""--help opens with examples that work, and real shells complete commands, flags and their values."""

import os
import pty
import select
import shlex
import signal
import subprocess

import pytest

from gpu_health import __version__
from gpu_health.config.arguments import COMMANDS, EXAMPLES
from parsers import PARSERS
from programs import need
from rig import PATIENCE, run

# What is typed after the program's name, and what Tab makes of it.
TABS = {
    "doc": "doctor",
    "--demo doc": "--demo doctor",
    "--web.l": "--web.listen-address",
    "--log.level w": "--log.level warn",
    "--expect.mig=e": "--expect.mig=enabled",
    "--config.file=site": "--config.file=site.yml",
    "--xid.severity 109=critical doc": "--xid.severity 109=critical doctor",
    "check --fail-on therm": "check --fail-on thermal_slowdown",
    "check --url gpu1:9723 --format j": "check --url gpu1:9723 --format json",
    "check --timeout=5s --format=j": "check --timeout=5s --format=json",
    "check --reser": "check --reser",  # that flag is another command's
    "probe --reser": "probe --reserved",
    "clear --state.dir s": "clear --state.dir state",
    "explain mig_no": "explain mig_no_instances",
    "slurm check-s": "slurm check-settings",
    "slurm prolog site": "slurm prolog site.yml",
    "completion z": "completion zsh",
    "qualify --sl": "qualify --slurm.config",
    "kubernetes --url.scheme=https --dr": "kubernetes --url.scheme=https --dry-run",
}
# Each shell's arguments, and its line that loads the script.
SHELLS = {
    "bash": (["--norc", "-i"], "source ./_gpu-health-exporter"),
    "zsh": (["-f", "-i"], "fpath+=$PWD; autoload compinit; compinit -u -D"),
    "fish": (["--no-config", "-i"], "source ./_gpu-health-exporter"),
}


def type_into(shell, keys, folder):
    """Enters the lines on a terminal, each once the last has run."""
    ours, theirs = pty.openpty()
    environment = {"PATH": f"{folder}/bin:/usr/bin:/bin", "HOME": str(folder), "TERM": "xterm", "LANG": "C.UTF-8"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(["setsid", "--ctty", *shell], cwd=folder, env=environment, **streams) as process:
        try:
            for line in keys:
                os.write(ours, f"{line}\necho done | tr a-z A-Z\n".encode())
                screen = b""
                while b"DONE" not in screen:
                    assert select.select([ours], [], [], PATIENCE)[0], screen
                    screen += os.read(ours, 65536)
        finally:
            process.send_signal(signal.SIGKILL)
            os.close(ours)
            os.close(theirs)


@pytest.mark.slow
@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_in_a_real_shell(shell, tmp_path):
    arguments, load = SHELLS[shell]
    program = need(shell)
    (tmp_path / "_gpu-health-exporter").write_text(run("completion", shell).stdout)
    (tmp_path / "site.yml").touch()
    (tmp_path / "state").mkdir()
    (tmp_path / "bin").mkdir()
    # In the program's place, this notes the line that was entered.
    (noter := tmp_path / "bin/gpu-health-exporter").write_text('#!/bin/sh\necho "$*" >>entered\n')
    noter.chmod(0o755)

    type_into([program, *arguments], [load, *(f"gpu-health-exporter {typed}\t" for typed in TABS)], tmp_path)

    entered = [line.rstrip("/=") for line in (tmp_path / "entered").read_text().splitlines()]
    assert dict(zip(TABS, entered, strict=True)) == TABS


@pytest.mark.parametrize("command", EXAMPLES)
def test_the_examples_are_taken_by_their_parsers(command):
    for example in EXAMPLES[command]:
        words = shlex.split(f"{command} {example}".partition(" -- ")[0])
        name = words.pop(0) if words and words[0] in COMMANDS else ""
        PARSERS[name].parse_args(words)


def test_help_opens_with_examples_then_commands_then_the_usual_settings():
    done = run("--help")
    order = ["gpu-health-exporter doctor", *(f"\n  {name} " for name in COMMANDS), "--expect.gpus", "--poll.interval"]
    places = [done.stdout.index(each) for each in order]
    assert (done.returncode, places) == (0, sorted(places))


def test_completion_refuses_a_bad_setting_as_every_command_does():
    done = run("completion", "bash", "--poll.interval=soon")
    assert (done.returncode, done.stdout) == (2, "")
    assert "--poll.interval" in done.stderr


def test_the_version_needs_no_command_loaded():
    done = run("--version", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.stdout == f"gpu-health-exporter {__version__}\n"
    assert "argparse" in done.stderr and "pydantic" not in done.stderr


def test_every_command_with_flags_of_its_own_has_examples():
    assert set(COMMANDS) - set(EXAMPLES) == {"resume", "report"}
