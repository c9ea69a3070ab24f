"""The driver's pid is taken for a process of our procfs only where the two must be the same."""

import pytest

from gpu_health.model.facts import Owner
from gpu_health.sources.owners import Holder, ListedPids, Owners

HOST = {"proc/2/comm": "kthreadd\n"}
MOUNTED_IN_A_CONTAINER = HOST | {"proc/self/status": "NSpid:\t900\t7\n"}
GVISOR = {"proc/version": "Linux version 4.4.0 #1 SMP Sun Jan 10 15:06:54 PST 2016\n"}
WSL = {"proc/sys/kernel/osrelease": "5.15.167.4-microsoft-standard-WSL2\n"}
OLD, NEW = ({"sys/module/nvidia/version": version} for version in ("535.104.05", "535.113.01"))


def machine_with_a_process(root, files, pid, open_file):
    process = {f"proc/{pid}/comm": "python\n", f"proc/{pid}/cgroup": "0::/slurmstepd.scope/job_7/step_0\n"}
    for name, text in (process | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    if open_file:
        (root / f"proc/{pid}/fd").mkdir()
        (root / f"proc/{pid}/fd/3").symlink_to(open_file)
    return root / "proc", root / "sys"


@pytest.mark.parametrize(
    ("files", "pid", "open_file", "is_identified"),
    [
        (HOST | NEW, 50, None, True),
        (HOST | OLD, 50, None, True),
        (HOST | NEW, 1, None, False),
        (HOST | NEW | {"proc/50/status": "PPid:\t2\n"}, 50, None, False),
        (HOST | NEW | {"proc/50/status": "PPid:\t20\n"}, 50, None, True),
        (NEW, 50, None, True),
        (NEW | {"proc/50/status": "PPid:\t2\n"}, 50, None, True),  # in a container, pid 2 is any process
        (NEW, 1, "/dev/nvidia0", True),
        (NEW, 1, "/dev/null", False),
        (NEW | GVISOR, 1, "/dev/nvidia0", False),
        (OLD, 50, "/dev/null", False),
        (OLD, 50, "/dev/nvidiactl", True),
        (MOUNTED_IN_A_CONTAINER | NEW, 50, None, False),
        (MOUNTED_IN_A_CONTAINER | OLD, 50, None, True),
        (WSL, 50, None, False),
        (WSL, 50, "/dev/dxg", True),
    ],
)
def test_only_an_identified_process_lends_its_name_and_job(tmp_path, files, pid, open_file, is_identified):
    owners = Owners(*machine_with_a_process(tmp_path, files, pid, open_file), names=True, max_age=60)
    expected = Holder(Owner("7", process="python")) if is_identified else Holder(is_identified=False)
    assert owners(pid) == expected


@pytest.mark.parametrize(
    ("files", "open_file", "expected"), [(HOST, None, True), (NEW, "/dev/null", False), (NEW, "/dev/nvidia0", True)]
)
def test_the_kernel_logs_pid_is_the_hosts(tmp_path, files, open_file, expected):
    assert ListedPids(*machine_with_a_process(tmp_path, files, 50, open_file)).is_that_host_process(50) == expected
