"""Answers `doctor --demo --job` from the simulated past, through the same readers and rules as for a real job."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence

from gpu_health.client import history
from gpu_health.common.errors import CannotTell
from gpu_health.common.text import listed
from gpu_health.doctor.job import inquiry, log_files
from gpu_health.doctor.job.inquiry import Question
from gpu_health.doctor.job.model import Inquiry, JobRecord, Run, SlurmNode
from gpu_health.model.history import HistoryDocument
from gpu_health.simulator import demo_past
from gpu_health.simulator.demo import open_demo


def inquire(job_id: str) -> Inquiry:
    if not (job := demo_past.JOBS.get(job_id)):
        raise CannotTell(f"the demo has no job {job_id}; its jobs are {listed(demo_past.JOBS, most=8)}")
    start, end = job.times(time.time())
    with open_demo() as demo:
        folder = demo.with_past().parent
        (folder / f"slurm-{job_id}.out").write_text(job.log)
        record = JobRecord(
            job_id,
            "FAILED",
            node_list=",".join(job.nodes),
            start=start,
            end=end,
            exit_status=1,
            name=job.name,
            work_dir=str(folder),
            log_patterns=("",),
        )
        run = Run((record,))

        def ask_nodes(questions: Sequence[Question]) -> list[HistoryDocument]:
            return [history.read_whole(demo.past_of(node.name), query) for node, query, _ in questions]

        questions = [Question(SlurmNode(name, name), inquiry.query_for(record, run)) for name in job.nodes]
        logs = log_files.read(run)
        found = next(inquiry.ask([(run, questions)], ask_nodes))
    return found._replace(logs=logs._replace(paths=tuple(map(os.path.basename, logs.paths))))
