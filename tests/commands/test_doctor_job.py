"""`doctor --job` and `history` on many nodes, through the real program. Slurm's commands are stand-ins here."""

import json
import os
import socket
import sys
import time

import pytest

from rig import JOB, becomes, run, soon
from slurm_site import in_job

# Prints the chosen fields of its rows, as squeue, sinfo and sacct do.
STAND_IN = f"""#!{sys.executable}
import json, sys
table = json.load(open(sys.argv[0] + ".json"))
flags = dict(word.partition("=")[::2] for word in sys.argv[1:])
if isinstance(table, str):
    sys.exit(table)
if "--helpformat" in flags:
    print(*table[0])
elif "--format" in flags:
    for row in table:
        print("".join(str(row[field]) + flags["--delimiter"] for field in flags["--format"].split(",")))
else:
    columns = [column.split(":0") for column in flags["--Format"].split(",")]
    for row in table:
        print("".join(str(row.get(field, "N/A")) + suffix for field, suffix in columns))
"""
FORGOTTEN = "slurm_load_jobs error: Invalid job id specified"


@pytest.fixture
def ask(tmp_path):
    def ask(*flags, **tables):
        for program in ("squeue", "sinfo", "sacct"):
            (tmp_path / program).write_text(STAND_IN)
            (tmp_path / program).chmod(0o755)
            (tmp_path / f"{program}.json").write_text(json.dumps(tables.get(program, "accounting is disabled")))
        return run("doctor", *flags, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})

    return ask


@pytest.fixture
def unused_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def running_job(node):
    exporter = node.start()
    exporter.after_polls()
    node.process(JOB, "python", in_job(4711))
    node.run(1, JOB, 9000)
    becomes(lambda: exporter.labels("gpu_owner_processes", "slurm_job"), {"4711"})
    return exporter


def raises(node, exporter, xid):
    node.log(node.xid_line(1, xid).replace("4242", str(JOB)))
    soon(lambda: exporter.value("gpu_xid_errors_total", xid=xid))


def test_the_first_cause_among_many_nodes(make_node, ask, unused_port):
    nodes = [make_node(), make_node()]
    healthy, faulty = map(running_job, nodes)
    raises(nodes[1], faulty, 79)
    raises(nodes[0], healthy, 43)
    good, bad, silent = (f"127.0.0.1:{port}" for port in (healthy.port, faulty.port, unused_port))

    def history(*addresses):
        done = run("history", "--job=4711", "--format=json", *(f"--url={each}" for each in addresses))
        return done.returncode, json.loads(done.stdout)

    status, document = history(good, bad, silent)
    assert (status, document["finding"], document["evidence"]["node"]) == (0, "hardware", bad)
    assert [each["finding"] for each in document["nodes"]] == ["own_code", "hardware", "unknown"]
    assert [event["node"] for event in document["events"] if event["xid"]] == [bad, good]
    assert (history(good)[1]["finding"], history(good, silent)[1]["finding"]) == ("own_code", "unclear")
    assert history(silent, f"localhost:{unused_port}")[0] == 3
    assert f"{silent} did not answer" in run("history", "--job=4711", f"--nodes={good},{silent}").stdout

    # Slurm has forgotten the job, so the user names its nodes.
    done = ask("--job=4711", f"--nodes={good},{bad},{silent}", squeue=FORGOTTEN)
    assert [
        word for word in (f"GPU 1 of {bad}", "Xid 79", "hardware's", f"{silent} did not") if word not in done.stdout
    ] == []


def test_the_database_answers_once_the_controller_has_forgotten_the_job(node, ask, tmp_path):
    exporter = running_job(node)
    started = int(time.time()) + 1
    (tmp_path / "slurm-4700_2.out").write_text("torch.OutOfMemoryError: CUDA out of memory.\n")
    row = {
        "JobIDRaw": 4711,
        "JobID": "4700_2",
        "State": "FAILED",
        "NodeList": "gpu7",
        "NNodes": 1,
        "Partition": "p",
        "Start": started,
        "End": started,
        "ExitCode": "1:0",
        "User": "ann",
        "WorkDir": str(tmp_path),
        "JobName": "a|b\n\x1b[2J NodeList=other",
    }
    tables = {"squeue": FORGOTTEN, "sacct": [row], "sinfo": [{"NodeList": "gpu7", "NodeAddr": "127.0.0.1"}]}
    flags = ("--job=4700_2", f"--nodes.url={{}}:{exporter.port}")
    answer = json.loads(ask(*flags, "--format=json", **tables).stdout)
    assert (answer["job"], answer["finding"], answer["blame"]) == ("4700_2", "nothing", "program")
    assert (answer["errors"], answer["logs"]) == (["out of memory"], [str(tmp_path / "slurm-4700_2.out")])
    assert "\x1b" not in ask(*flags, **tables).stdout


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--job=999"], 3, "job 999 was not found in Slurm (sacct: accounting is disabled)"),
        (["--job=--all"], 2, "expected a Slurm job's id"),
        (["--job="], 2, "--job"),
        (["--job=7", "--device=0"], 2, "does not go with"),
        (["--url=127.0.0.1:1"], 2, "need --job"),
        (["--demo", "--job=7"], 3, "its jobs are 4102"),
    ],
)
def test_what_cannot_be_answered(ask, flags, status, words):
    done = ask(*flags, squeue=FORGOTTEN)
    assert (done.returncode, done.stdout, words in done.stderr) == (status, "", True), done.stderr


@pytest.mark.parametrize(("job", "blame", "nodes"), [(4702, "hardware", ["gpu02"]), (4650, "program", [])])
def test_the_demo(job, blame, nodes):
    answer = json.loads(run("doctor", "--demo", f"--job={job}", "--format=json").stdout)
    assert (answer["blame"], answer["bad_nodes"], "demo" in answer["notes"][0]) == (blame, nodes, True)
