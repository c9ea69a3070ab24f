"""Checks that Prolog, Epilog and HealthCheckProgram in slurm.conf lead to the hooks."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpu_health.slurm import settings
from gpu_health.slurm.conf_files import matching_files
from gpu_health.slurm.setup_check import scripts
from gpu_health.slurm.setup_check.advice import Advice, Change, Kind, Setting, rewrite
from gpu_health.slurm.setup_check.site import Site

_PACKAGED = Path("/usr/share/gpu-health-exporter/slurm")
_SEVERAL_LINES_SINCE = (24, 5)  # Older releases use only the last Prolog line and the last Epilog line.
_RELATIVE_PATHS_SINCE = (23, 11)
_NO_MATCH = "matches no file"


class Wire(NamedTuple):
    """The key of slurm.conf that runs one hook."""

    key: str
    hook: str
    loss: str  # what goes wrong without the hook
    takes_several: bool = True  # True if Slurm accepts globs, relative paths and several lines


WIRES = (
    Wire("Prolog", "prolog", "jobs start on GPUs that nobody has checked"),
    Wire("Epilog", "epilog", "what a job leaves on a GPU goes unnoticed"),
    Wire("HealthCheckProgram", "healthcheck", "no idle node is drained, and no node is resumed", takes_several=False),
)


class Program(NamedTuple):
    """A file that Slurm tries to run."""

    setting: Setting
    path: Path
    problem: str  # why the hook can't work through this file, or ""


def check(site: Site, wire: Wire) -> Iterator[Advice]:
    """Yields what is wrong with the way from one key of slurm.conf to its hook."""
    programs = _programs(site, wire)
    calls = [
        (program, call)
        for program in programs
        if not program.problem and (call := scripts.find_call(program.path, wire.hook))
    ]
    broken = [program for program in programs if program.problem]
    unknown = [each for each in programs if not (each.problem or _is_known_to_miss(each.path))]
    for program in broken:
        yield _about_broken(site, wire, program, "Advice" if calls or unknown else "Not wired")
    for program, call in calls:
        yield from _about_call(site, wire, program, call)
    if calls or (broken and len(broken) == len(programs)):
        return
    changes = _how_to_wire(site, wire, [program for program in programs if not program.problem])
    if unknown:
        names = ", ".join(f"{program.path} ({program.setting.place})" for program in unknown)
        yield Advice(
            f"{wire.key} runs {names}, with no visible call of the hook. Without one, {wire.loss}.",
            changes,
            "Can't tell",
        )
    elif not programs:
        yield Advice(f"{wire.key} is not set, so {wire.loss}.", changes, "Not wired")
    else:
        places = ", ".join(dict.fromkeys(program.setting.place for program in programs))
        yield Advice(f"{wire.key} ({places}) does not run the hook, so {wire.loss}.", changes, "Not wired")


def runs_other_programs(site: Site, wire: Wire) -> bool:
    """Says whether the key runs anything but the hook itself."""
    return any(not each.problem and not scripts.hook_of(each.path) for each in _programs(site, wire))


def _programs(site: Site, wire: Wire) -> list[Program]:
    lines = [setting for setting in site.slurm.every(wire.key) if setting.value]
    if len(lines) > 1 and (not wire.takes_several or site.is_older_than(_SEVERAL_LINES_SINCE)):
        lines = lines[-1:]
    return [program for setting in lines for program in _programs_of_line(site, wire, setting)]


def _programs_of_line(site: Site, wire: Wire, setting: Setting) -> list[Program]:
    folder, value = site.slurm.path.parent, setting.value
    if not value.startswith("/") and (not wire.takes_several or site.is_older_than(_RELATIVE_PATHS_SINCE)):
        return [Program(setting, Path(value), "is not an absolute path")]
    whole = folder / value
    if not (wire.takes_several and _is_pattern(value)):
        return [Program(setting, whole, scripts.why_unusable(whole))]
    if paths := matching_files(folder, value):
        return [Program(setting, path, scripts.why_unusable(path)) for path in paths]
    is_hidden = not all(os.access(parent, os.R_OK) for parent in whole.parents if os.path.exists(parent))
    return [Program(setting, whole, "" if is_hidden else _NO_MATCH)]


def _is_known_to_miss(path: Path) -> bool:
    """Says whether a program, in which no call of the hook was found, certainly has none."""
    return bool(scripts.hook_of(path)) or scripts.cannot_call_anything(path)


def _about_broken(site: Site, wire: Wire, program: Program, kind: Kind) -> Advice:
    result = "Slurm drains this node at its next job" if wire.takes_several else wire.loss
    if program.problem == "is not executable":
        change = Change("Run:", f"chmod +x {shlex.quote(str(program.path))}")
    elif program.problem == _NO_MATCH and (link := _link_into_pattern(site, wire, program)):
        change = link
    elif _is_pattern(program.setting.value) and os.path.lexists(program.path):
        change = Change(f"Move {program.path} out of that folder.")
    elif program.problem == "is not an absolute path" and os.path.isfile(
        whole := site.slurm.path.parent / program.path
    ):
        change = rewrite(program.setting, wire.key, whole)
    elif kind == "Not wired" and program.path != (ours := _our_script(site, wire)):
        change = rewrite(program.setting, wire.key, ours)
    else:
        change = Change("Install that file on every node.")
    problem = f"{wire.key} ({program.setting.place}) names {program.path}, which {program.problem}, so {result}."
    return Advice(problem, (change,), kind)


def _about_call(site: Site, wire: Wire, program: Program, call: scripts.Call) -> Iterator[Advice]:
    subject = f"{wire.key} ({program.setting.place})"
    if call.hook_file and _lacks_run_hook(call.hook_file):
        yield Advice(
            f"{subject} runs a copy of the hook that has no run-hook beside it, so {wire.loss}.",
            (Change("Replace the copy with a link:", _link(_our_script(site, wire), call.hook_file, "-sf")),),
            "Not wired",
        )
    lines = site.slurm.every(wire.key)
    if program.setting != lines[-1] and site.release is None:
        yield Advice(
            f"{subject} is followed by another such line, and Slurm before 24.05 uses only the last.",
            (Change("With such a release, move the hook's call into a script that runs both."),),
            "Can't tell",
        )
    if wire.hook == "prolog" and call.loses_status_at:
        command = [str(call.hook_file or _our_script(site, wire)), *filter(None, [call.settings_file])]
        yield Advice(
            f"{subject} ignores the hook's exit status, so a job starts on a GPU that has just failed its probe.",
            (Change(f"Change the call at {call.loses_status_at} to:", f"{shlex.join(command)} || exit 1"),),
        )
    used = call.settings_file or str(settings.usual_file())
    if "$" not in used and os.path.realpath(used) != os.path.realpath(site.settings_file):
        command = ["gpu-health-exporter", "slurm", "check-settings", *filter(None, [call.settings_file])]
        yield Advice(
            f"Slurm runs a hook with the settings in {used}, and not with those that were checked here.",
            (Change("Run:", shlex.join(command)),),
        )


def _lacks_run_hook(script: Path) -> bool:
    return not os.path.isfile(script.with_name("run-hook"))


def _how_to_wire(site: Site, wire: Wire, programs: list[Program]) -> tuple[Change, ...]:
    """Returns the change that adds the hook, and keeps the site's own programs."""
    ours = _our_script(site, wire)
    if not programs:
        return (site.slurm.write(wire.key, ours),)
    setting, path, _ = programs[-1]
    if link := _link_into_pattern(site, wire, programs[-1]):
        return (link,)
    if scripts.hook_of(path):  # It is one of the other hooks.
        return (rewrite(setting, wire.key, ours),)
    if wire.takes_several and site.release and not site.is_older_than(_SEVERAL_LINES_SINCE):
        return (site.slurm.add(wire.key, ours),)
    call = shlex.quote(str(ours)) + (" || exit 1" if wire.hook == "prolog" else "")
    wrapper = site.slurm.path.with_name(f"gpu-health-{wire.hook}")
    return (
        Change(
            f"Make the executable script {wrapper} on every node, with #!/bin/sh and this line:",
            f"{call}; exec {shlex.quote(str(path))}",
        ),
        rewrite(setting, wire.key, wrapper),
    )


def _link_into_pattern(site: Site, wire: Wire, program: Program) -> Change | None:
    """Returns the command that adds the hook to a folder of scripts, if the line names such a folder."""
    pattern = os.path.basename(program.setting.value)
    if "*" not in pattern or _is_pattern(str(link := program.path.parent / pattern.replace("*", "gpu-health"))):
        return None
    return Change("Run on every node:", _link(_our_script(site, wire), link, "-s"))


def _is_pattern(text: str) -> bool:
    return any(mark in text for mark in "*?[")


def _link(target: Path, name: Path, flags: str) -> str:
    return shlex.join(["ln", flags, str(target), str(name)])


def _our_script(site: Site, wire: Wire) -> Path:
    """Returns where the hook is installed: beside a hook that is wired, in the release archive, or in the package."""
    named = (site.slurm.path.parent / line.value for each in WIRES for line in site.slurm.every(each.key))
    folders = [Path(os.path.realpath(path)).parent for path in named if scripts.hook_of(path)]
    candidates = [folder / wire.hook for folder in (*folders, Path(sys.prefix).parent / "slurm")]
    usable = (path for path in candidates if scripts.hook_of(path) and not _lacks_run_hook(path))
    return next(usable, _PACKAGED / wire.hook)
