"""Asks Slurm about a job and its nodes, with the commands that any user may run."""

from __future__ import annotations

import os
import re
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpu_health.common.errors import CannotTell
from gpu_health.common.text import duration, printable
from gpu_health.doctor.job.model import JobRecord, SlurmNode

LONGEST_COMMAND = 10.0  # seconds
_SQUEUE_FIELDS = (
    "JobID", "State", "ArrayJobID", "ArrayTaskID", "HetJobID", "Reason", "NodeList", "NumNodes", "Partition",
    "StartTime", "EndTime", "exit_code", "RestartCnt", "Name", "UserName", "WorkDir", "BatchFlag", "STDOUT", "STDERR",
)  # fmt: skip
_SACCT_FIELDS = (
    "JobIDRaw", "JobID", "State", "NodeList", "NNodes", "Partition", "Start", "End", "ExitCode", "JobName", "User",
    "WorkDir",
)  # fmt: skip
_NEWER_SACCT_FIELDS = ("StdOut", "StdErr", "OriginalSLUID")
_SINFO_FIELDS = ("NodeList", "NodeAddr", "Gres", "StateLong")
_NO_VALUE = ("N/A", "n/a", "(null)", "None", "none", "None assigned", "Unknown")

Row = Mapping[str, str]


class Slurm:
    """Runs Slurm's commands. Each method raises CannotTell if its command fails."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        # A job's name and paths can hold any text, so the fields are separated by a text that nobody can know.
        self._separator = f"|{os.urandom(6).hex()}|"

    def in_the_controller(self, job: str) -> list[JobRecord]:
        """Returns the records that the controller still has."""
        command = ["squeue", "--all", "--noheader", "--states=all", f"--jobs={job}"]
        try:
            rows = self._table(command, _SQUEUE_FIELDS)
        except CannotTell as error:
            if "Invalid job id" in str(error):
                return []
            raise
        try:
            sluids = {row["JobID"]: row["Sluid"] for row in self._table(command, ("JobID", "Sluid"))} if rows else {}
        except CannotTell:  # Slurm before 26.05 has no such field.
            sluids = {}
        return [replace(_from_squeue(row), sluid=sluids.get(row["JobID"], "")) for row in rows]

    def in_the_database(self, job: str) -> list[JobRecord]:
        """Returns the records of the accounting database, with one for each run of a requeued job."""
        known = self._run(["sacct", "--helpformat"]).split()
        fields = (*_SACCT_FIELDS, *(field for field in _NEWER_SACCT_FIELDS if field in known))
        flags = ["--allocations", "--duplicates", "--noheader", "--parsable", f"--delimiter={self._separator}"]
        output = self._run(["sacct", *flags, f"--jobs={job}", f"--format={','.join(fields)}"])
        return list(map(_from_sacct, self._rows(output, fields)))

    def nodes(self, node_list: str = "", partitions: str = "") -> list[SlurmNode]:
        """Returns the nodes of this list, or else of these partitions."""
        choice = ["--all", f"--nodes={node_list}"] if node_list else [f"--partition={partitions}"]
        rows = self._table(["sinfo", "--noheader", "--Node", *choice], _SINFO_FIELDS)
        return list({row["NodeList"]: _from_sinfo(row) for row in rows}.values())

    def _table(self, command: Sequence[str], fields: Sequence[str]) -> list[Row]:
        columns = ",".join(f"{field}:0{self._separator}" for field in fields)
        return self._rows(self._run([*command, f"--Format={columns}"]), fields)

    def _rows(self, output: str, fields: Sequence[str]) -> list[Row]:
        cells = iter("" if cell.strip() in _NO_VALUE else cell for cell in output.split(self._separator))
        rows = (dict(zip(fields, row, strict=True)) for row in zip(*[cells] * len(fields), strict=False))
        return [row | {fields[0]: row[fields[0]].strip()} for row in rows]

    def _run(self, command: Sequence[str]) -> str:
        # A user's own variables, such as SQUEUE_PARTITION, could hide the job or change the output.
        kept = {name: value for name, value in os.environ.items() if not re.match("SQUEUE_|SACCT_|SINFO_", name)}
        try:
            done = subprocess.run(
                command,
                env=kept | {"SLURM_TIME_FORMAT": "%s"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=max(0, min(LONGEST_COMMAND, self._deadline - time.monotonic())),
            )
        except subprocess.TimeoutExpired as error:
            raise CannotTell(f"{command[0]} did not answer within {duration(error.timeout)}") from None
        except OSError as error:
            raise CannotTell(f"{command[0]} can't be run here: {error.strerror}") from None
        if done.returncode:
            last_line = os.fsdecode(done.stderr).strip().rpartition("\n")[2].removeprefix(f"{command[0]}: ")
            raise CannotTell(f"{command[0]}: {printable(last_line) or f'it exited with {done.returncode}'}")
        return os.fsdecode(done.stdout)


def _number(text: str) -> int:
    return int(found[0]) if (found := re.match(r"[0-9]{1,12}", text)) else 0


def _exit_status_and_signal(text: str) -> tuple[int, int]:
    """Parses an exit code such as 1:0. An older squeue prints the number that wait() gives instead."""
    status, colon, signal = text.partition(":")
    return (_number(status), _number(signal)) if colon else (_number(text) >> 8 & 0xFF, _number(text) & 0x7F)


def _from_squeue(row: Row) -> JobRecord:
    # An older squeue shows this name for every job that names no file, although a task of an array has another.
    usual = f"{row['WorkDir']}/slurm-{row['JobID']}.out"
    patterns = ["" if row[field] == usual else row[field] for field in ("STDOUT", "STDERR")]
    record = JobRecord(
        row["JobID"],
        row["State"],
        row["ArrayJobID"] if row["ArrayTaskID"] else "",
        row["ArrayTaskID"],
        row["HetJobID"],
        reason=row["Reason"],
        node_list=row["NodeList"],
        node_count=_number(row["NumNodes"]),
        partitions=row["Partition"],
        restarts=_number(row["RestartCnt"]),
        name=row["Name"],
        user=row["UserName"],
        work_dir=row["WorkDir"],
        log_patterns=tuple(patterns) if _number(row["BatchFlag"]) else (),
    )
    return _with_ending(record, row["StartTime"], row["EndTime"], row["exit_code"])


def _from_sacct(row: Row) -> JobRecord:
    first, mark, rest = re.split(r"([_+]|$)", row["JobID"], maxsplit=1)
    record = JobRecord(
        row["JobIDRaw"],
        row["State"].partition(" ")[0],  # The state may be "CANCELLED by 1000".
        first if mark == "_" else "",
        rest if mark == "_" else "",
        first if mark == "+" else "",
        row.get("OriginalSLUID", ""),
        node_list=row["NodeList"],
        node_count=_number(row["NNodes"]),
        partitions=row["Partition"],
        name=row["JobName"],
        user=row["User"],
        work_dir=row["WorkDir"],
        log_patterns=(row["StdOut"], row["StdErr"]) if "StdOut" in row else None,
    )
    return _with_ending(record, row["Start"], row["End"], row["ExitCode"])


def _with_ending(record: JobRecord, start: str, end: str, exit_code: str) -> JobRecord:
    """Adds the times and the exit code. For a job that waits or runs, Slurm's times are only plans."""
    exit_status, signal = _exit_status_and_signal(exit_code)
    began = _number(start) or None if record.node_list or record.has_ended else None
    ended = _number(end) or None if record.has_ended else None
    return replace(record, start=began, end=ended, exit_status=exit_status, signal=signal)


def _from_sinfo(row: Row) -> SlurmNode:
    has_gpus = bool(re.search(r"\bgpu\b", row["Gres"]))
    is_out = row["StateLong"].startswith(("drain", "down", "fail"))
    return SlurmNode(row["NodeList"], row["NodeAddr"] or row["NodeList"], has_gpus, is_out)
