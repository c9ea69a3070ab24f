"""Carries out `doctor --job`."""

from __future__ import annotations

import argparse
import json
import re
import time
from collections.abc import Sequence

from gpu_health.client import history, remote, targets
from gpu_health.client.fleet import Patience
from gpu_health.common.errors import BadSetting, CannotTell
from gpu_health.common.threads import run_each
from gpu_health.config.arguments import Parser, checked
from gpu_health.config.settings import Settings
from gpu_health.doctor import job_log, log_ranking
from gpu_health.doctor.job import inquiry, log_files, report, runs
from gpu_health.doctor.job.conclusion import conclude
from gpu_health.doctor.job.inquiry import Question
from gpu_health.doctor.job.model import Inquiry, JobRecord, Logs, Run, SlurmNode
from gpu_health.doctor.job.slurm_commands import Slurm
from gpu_health.doctor.job_log import ReportedErrors
from gpu_health.history import fleet
from gpu_health.history.query import parse_job
from gpu_health.model.history import HistoryDocument

_LOGS_AT_ONCE = 2


def _job_id(text: str) -> str:
    if not re.fullmatch(r"[1-9][0-9]{0,9}([_+][0-9]{1,10})?|s[0-9A-Z]{13}", job := parse_job(text.partition(".")[0])):
        raise ValueError("expected a Slurm job's id, such as 4711, 4711_3 or 4711+1")
    return job


def add_job_flag(parser: Parser) -> None:
    help = "Say why this Slurm job died. This needs no GPU, so it works on a login node."
    parser.add_argument("--job", type=checked(_job_id), metavar="ID", help=help)


def add_node_flags(parser: Parser) -> None:
    """Adds the flags that say how to reach the job's nodes, or which nodes to ask in place of Slurm's list."""
    parser.add_timeout(subject="--job")
    remote.add_flags(parser, many=True)
    targets.add_flags(parser)


def refuse_stray_flags(arguments: argparse.Namespace) -> None:
    """Raises BadSetting for flags that would be ignored, because they do not go with, or without, --job."""
    if arguments.job and (arguments.device is not None or arguments.python):
        raise BadSetting("--job: this flag does not go with --device or --python, because it tries no GPU")
    if not arguments.job and (arguments.urls or arguments.nodes or arguments.node_files or arguments.node_url):
        raise BadSetting("--url and --nodes need --job. To ask a daemon about its GPUs, use the check command")


def run(arguments: argparse.Namespace, settings: Settings, given: Sequence[ReportedErrors]) -> int:
    """Prints the answer, and returns the exit status. `given` has what --log and --error have found."""
    deadline = time.monotonic() + arguments.timeout
    notes: list[str] = []
    if settings.demo:
        from gpu_health.doctor.job import demo

        notes.append("This is a demo: the job and its nodes are simulated.")
        inquiries = [demo.inquire(arguments.job)]
        all_runs = [inquiries[0].run]
    else:
        all_runs, inquiries = _inquire(arguments, settings, deadline)
    answers = []
    for each in inquiries:
        logs = Logs(tuple(arguments.log)) if arguments.log else each.logs
        reported = log_ranking.at_site(job_log.combined([*given, logs.reported]), settings.policy())
        each = each._replace(logs=logs._replace(reported=reported))
        answers.append((each, conclude(each)))
    answer = report.document(answers, all_runs, notes)
    print(json.dumps(answer, indent=2) if arguments.format == "json" else "\n".join(report.text(answer)))
    return CannotTell.status if answer["blame"] == "unknown" else 0


def _inquire(arguments: argparse.Namespace, settings: Settings, deadline: float) -> tuple[list[Run], list[Inquiry]]:
    """Returns every run of the job, and what Slurm, the nodes and the logs say about the runs that matter."""
    slurm = Slurm(deadline)
    is_given = arguments.urls or arguments.nodes or arguments.node_files
    given = {target.name: target for target in targets.targets(arguments)} if is_given else {}
    pattern = targets.url_pattern(arguments, settings.web_listen_address[0].port)
    all_runs = _find_runs(slurm, arguments.job, has_nodes=bool(given))
    chosen = runs.to_examine(all_runs)

    def questions_for(run: Run) -> list[Question]:
        if not given:
            return inquiry.questions_for(run, slurm)
        # Each part of a heterogeneous job was on only some of the given nodes.
        queries = [inquiry.query_for(part, run) for part in run.parts]
        return [Question(SlurmNode(name, name), query, len(queries) > 1) for query in queries for name in given]

    def ask_nodes(questions: Sequence[Question]) -> list[HistoryDocument]:
        try:
            asked = [
                (given.get(node.name) or targets.of_node(*node[:2], pattern), query) for node, query, _ in questions
            ]
        except ValueError:
            return [fleet.without_answer("Slurm gives an address that can't be used")] * len(questions)
        patience = Patience(arguments.node_timeout, deadline)
        return history.fetch_many(asked, remote.credential_files(arguments), patience)

    inquiries = list(inquiry.ask([(run, questions_for(run)) for run in chosen], ask_nodes))
    if arguments.log:
        return all_runs, inquiries
    # The logs are read on threads, because a file server may never answer.
    logs = run_each(log_files.read, chosen, arguments.timeout, _LOGS_AT_ONCE, deadline)
    late = Logs(problems=("The log was not read, because --timeout ran out.",))
    return all_runs, [each._replace(logs=logs.get(each.run) or late) for each in inquiries]


def _find_runs(slurm: Slurm, job: str, has_nodes: bool) -> list[Run]:
    """Asks the controller, and the database if needed. If the user has named the nodes, Slurm need not know the job."""
    problems: list[str] = []

    def records(asked: str) -> tuple[list[JobRecord], list[JobRecord]]:
        current, stored = [], []
        try:
            current = slurm.in_the_controller(asked)
        except CannotTell as error:
            problems.append(str(error))
        try:
            stored = slurm.in_the_database(asked) if runs.lacks_something(current, asked) else []
        except CannotTell as error:
            problems.append(str(error))
        return current, stored

    current, stored = records(job)
    # One part of a heterogeneous job may have died of another part, so the whole job is examined.
    if (het_id := next((record.het_id for record in (*current, *stored)), "")) not in ("", job):
        current, stored = records(het_id)
    if current or stored:
        return runs.of_records(current, stored)
    if has_nodes:
        return [Run((JobRecord(job),))]
    forgets = "Without an accounting database, Slurm forgets a job a few minutes after its end"
    why = f" ({'; '.join(dict.fromkeys(problems))}). {forgets}" if problems else ""
    advice = "If you know the job's nodes, add --nodes LIST, and --log FILE for its log"
    raise CannotTell(f"job {job} was not found in Slurm{why}. {advice}")
