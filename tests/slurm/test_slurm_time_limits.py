"""How long each hook may take, and how Slurm's files are read."""

import math

import pytest

from gpu_health.slurm import conf_files, time_limits
from gpu_health.slurm.settings import HookSettings


@pytest.mark.parametrize(
    ("hook", "slurm", "settings", "for_gpus", "for_all"),
    [
        ("prolog", "", {}, 7, math.inf),
        ("prolog", "BatchStartTimeout=90", {}, 87, math.inf),
        ("prolog", "BatchStartTimeout=60 MessageTimeout=60", {}, 57, math.inf),
        ("prolog", "MessageTimeout=60", {}, 7, math.inf),
        ("prolog", "BatchStartTimeout=0 MessageTimeout=5", {}, 3.5, math.inf),
        ("prolog", "BatchStartTimeout=UNLIMITED", {}, 300, math.inf),
        ("prolog", "BatchStartTimeout=soon", {}, 7, math.inf),
        ("prolog", "BatchStartTimeout=90 PrologEpilogTimeout=20", {}, 17, 19.5),
        ("prolog", "BatchStartTimeout=90 PrologEpilogTimeout=20 PrologTimeout=50", {}, 47, 49.5),
        ("prolog", "PrologEpilogTimeout=0", {}, 7, math.inf),
        ("prolog", "BatchStartTimeout=90", {"prolog_timeout": 20}, 20, math.inf),
        ("prolog", "PrologTimeout=10", {"prolog_timeout": 20}, 7, 9.5),
        ("epilog", "PrologTimeout=10", {}, math.inf, math.inf),
        ("epilog", "PrologEpilogTimeout=65534", {}, math.inf, math.inf),
        ("epilog", "PrologEpilogTimeout=20 EpilogTimeout=5", {}, 3.5, 4.5),
        ("healthcheck", "HealthCheckProgram=/x", {}, 45, 59.5),
        ("healthcheck", "HealthCheckProgram=/x", {"check_timeout": 120}, 57, 59.5),
        ("healthcheck", "HealthCheckProgram=/x HealthCheckTimeout=20", {}, 17, 19.5),
        ("healthcheck", "", {"check_timeout": 120}, 120, math.inf),
    ],
)
def test_a_hook_ends_before_slurm_gives_up(hook, slurm, settings, for_gpus, for_all):
    options = conf_files.last_values([conf_files.parse_line(slurm)])
    assert time_limits.of_hook(hook, HookSettings(**settings), options) == (for_gpus, for_all)


def test_lines_keep_their_file_and_number(tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_CLUSTER_NAME", raising=False)
    (folder := tmp_path / "odd[name]" / "parts").mkdir(parents=True)
    (main := folder.parent / "slurm.conf").write_text(
        "# one\x0c\r\nClusterName=Big\r\nA=1,\\\r\n2 # note\r\nInclude parts/%c.conf\r\ninclude gone\r\nD=4\\"
    )
    (folder / "big.conf").write_text("Include beside-main\nInclude beside-me\nInclude slurm.conf\n")
    (folder.parent / "beside-main").write_text("\nB=2")
    (folder / "beside-me").write_text("C=3\n")
    reader = conf_files.Reader(main)
    assert [(file.name, number, text) for file, number, text in reader.lines()] == [
        ("slurm.conf", 2, "ClusterName=Big"),
        ("slurm.conf", 3, "A=1,2"),
        ("beside-main", 2, "B=2"),
        ("beside-me", 1, "C=3"),
        ("slurm.conf", 7, "D=4"),
    ]
    assert reader.unread == [folder.parent / "gone"]
