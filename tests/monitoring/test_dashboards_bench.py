"""The fleet benchmark still measures something. Its times are not judged here."""

import re
import subprocess
import sys

import pytest

from dashboards import panels
from programs import ROOT, need


@pytest.mark.heavy
def test_the_benchmark_gives_its_rules_and_panels_data_to_work_on():
    command = [sys.executable, "-m", "tools.bench.fleet", "--nodes=3", f"--prometheus={need('prometheus')}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "Slowest panel" in done.stdout, done.stderr
    assert int(re.search(r"with (\d+) alerts", done.stdout)[1]) >= 5
    answers = dict(re.findall(r"(?m)^  (.*) \((\d+) series\)", done.stdout))
    assert set(answers) == {each["title"] for each in panels("fleet")}
    assert {title for title, count in answers.items() if count == "0"} <= {
        "Sources that don't work",
        "Drained by the Slurm hooks",
        "Over the drain limit",
        "Time from fault to return",
        "Firing alerts",  # from the reload of the rules until their next evaluation
    }
