"""Records a scene: the driver's answers during one `report`, and the verdicts and readings that came from them."""

import json
import sys

from tools.realcard import status
from tools.realcard.results import read_capped
from tools.realcard.session import Failed, Session


def record(session: Session, name: str) -> None:
    calls, report, no_log = session.new_calls_file(), session.new_path("json"), session.new_path("kmsg")
    no_log.touch()  # The kernel log is not replayed, so it must not affect this verdict.
    # With this long interval, the only polls are those that `report` asks for. The last recorded answer to each call is
    # then the answer that the report is based on.
    flags = [f"--output={report}", f"--kmsg.path={no_log}", "--poll.interval=10m"]
    # With these timeouts, a hung driver gets its verdict within the step's time limit.
    flags += ["--poll.timeout=8s", "--probe.timeout=15s"]
    if exit_status := session.run(session.exporter("report", *flags, calls=calls)).status:
        raise Failed(f"report gave exit status {exit_status} while recording {name!r}")
    document = json.loads(report.read_bytes())
    answers = {}
    for line in read_capped(calls, 2**26).split("\n")[:-1]:
        answers.update(json.loads(line)["answers"])
    processes = (process for target in status.targets(document).values() for process in target["processes"])
    mps_server_pids = [str(process["pid"]) for process in processes if process["mps_server"]]
    host = session.run(
        [sys.executable, "-m", "tools.realcard.host", str(session.procfs), str(session.sysfs), *mps_server_pids]
    )
    session.results.scenes[name] = {
        "expected": status.essentials(document),
        "host": json.loads(host.output),
        "answers": dict(sorted(answers.items())),
    }
    session.lines.append(f"scene {name!r}: {len(answers)} answers; {status.verdicts(document)}")
