"""Finds and reads the log files of a job."""

from __future__ import annotations

import glob
import itertools
import os
import re
import stat
from collections.abc import Iterator

from gpu_health.common import host_list
from gpu_health.common.errors import BadSetting
from gpu_health.common.text import printable
from gpu_health.doctor import job_log
from gpu_health.doctor.job.model import JobRecord, Logs, Run

MAX_FILES = 8
_CLOCKS_DIFFER_BY = 300.0  # seconds; a file server's clock may differ from the controller's, and its cache adds a delay
_SYMBOL = re.compile(r"%([0-9]{0,2})([A-Za-z%])")
_NAMES_THE_JOB = re.compile(r"%[0-9]{0,2}[jJAS]")
_NUMBER = re.compile(r"0*([0-9]+)")  # a whole number, without the zeros that pad it
_NO_TASK = "4294967294"  # what Slurm writes for %a in a job that is not part of an array
_GIVE_THE_LOG = "Name the log with --log FILE."


def as_glob(pattern: str, record: JobRecord) -> str:
    """Turns one of Slurm's filename patterns into a pattern for `glob`. An empty pattern is Slurm's default."""
    pattern = pattern or ("slurm-%A_%a.out" if record.task else "slurm-%j.out")
    if "\\" in pattern:  # A backslash makes Slurm leave the symbols as they are.
        return glob.escape(os.path.join(record.work_dir, pattern.replace("\\", "")))
    values = {
        "%": "%",
        "A": record.array_id or record.raw_id,
        "a": record.task or _NO_TASK,
        "b": (record.task or _NO_TASK)[-1],
        "j": record.raw_id,
        "J": record.raw_id,
        "S": record.sluid,
        "u": record.user,
        "x": record.name,
    }
    # The batch script has these values. If the name has the job's id, the files of the job's other tasks are found too.
    of_the_script = {"N": next(host_list.expand(record.node_list), ""), "n": "0", "t": "0", "s": "batch", "r": "0"}
    is_unique = bool(_NAMES_THE_JOB.search(pattern))

    def expand(place: int, text: str, width: str = "") -> str:
        if place % 3 == 0:
            return glob.escape(text)
        if text in of_the_script and is_unique:
            return "*"
        value = (values | of_the_script).get(text, f"%{width}{text}")
        return glob.escape(value.zfill(min(int(width or 0), 10)) if value.isdecimal() else value)

    pieces = _SYMBOL.split(pattern)  # plain text, then a width and a letter, then plain text, and so on
    expanded = "".join(expand(place, text, pieces[place - 1]) for place, text in enumerate(pieces) if place % 3 != 1)
    return os.path.join(glob.escape(record.work_dir), expanded)


def _candidates(record: JobRecord) -> Iterator[str]:
    """Yields the paths at which the job's logs may be."""
    if record.log_patterns is not None:
        # Standard error has a file of its own only if the job names one.
        for pattern in dict.fromkeys([*record.log_patterns[:1], *filter(None, record.log_patterns[1:])]):
            if record.work_dir or os.path.isabs(pattern):
                yield from sorted(glob.glob(wanted := as_glob(pattern, record))) or [re.sub(r"\[(.)\]", r"\1", wanted)]
        return
    # An older database does not store the logs' names, so look for files that have the job's id in their name.
    ids = f"{record.raw_id}|{re.escape(record.id)}"
    # A number after another number and "_" is a task of some array.
    name = re.compile(rf"(?<![0-9])(?<![0-9]_)({ids})(?![0-9]|_[0-9]).*\.(out|err|log)$")
    for folder in ("", "*[Ll]og*/") if record.work_dir else ():
        paths = glob.iglob(f"{glob.escape(record.work_dir)}/{folder}*")
        yield from (path for path in paths if name.search(os.path.basename(path)))


def _why_not_read(path: str, record: JobRecord) -> str:
    """Returns why a file must not be taken for this run's log, or "" if it may be read."""
    try:
        file = os.stat(path)
    except OSError as error:
        return error.strerror or "it can't be read"
    if not stat.S_ISREG(file.st_mode):
        return "it is not a plain file"
    numbers = set(_NUMBER.findall(path.removeprefix(record.work_dir)))
    if record.task and numbers.isdisjoint({record.task, record.raw_id}):
        return "all tasks of the array write to it"
    if record.start and file.st_mtime < record.start - _CLOCKS_DIFFER_BY:
        return "it is older than the job"
    # Many jobs can write to a file whose name has no job id.
    is_shared = numbers.isdisjoint({record.array_id, record.raw_id})
    if is_shared and record.end and file.st_mtime > record.end + _CLOCKS_DIFFER_BY:
        return "it was changed after the job ended"
    return ""


def read(run: Run) -> Logs:
    """Reads the logs that Slurm wrote for the run. A log that can't be read is named among the problems."""
    if run.requeued_as and run.requeued_as.start:
        return Logs(problems=("The log was not read, because it now belongs to a later run of the job.",))
    record = run.parts[0]  # The first part of a heterogeneous job runs the batch script.
    if not (record.node_list or run.requeued_as):
        return Logs()
    paths, reports, problems = [], [], []
    for path in itertools.islice(dict.fromkeys(_candidates(record)), MAX_FILES):
        try:
            if why_not := _why_not_read(path, record):
                raise BadSetting(f"{printable(path, 1024)}: {why_not}")
            reports.append(job_log.from_file(path))
            paths.append(path)
        except BadSetting as error:
            problems.append(f"A log was not read: {str(error).removeprefix('--log: ')}.")
    if not paths:
        problems.append(_GIVE_THE_LOG if problems else f"Slurm names no log file for this job. {_GIVE_THE_LOG}")
    return Logs(tuple(paths), job_log.combined(reports), tuple(problems))
