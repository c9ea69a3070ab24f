"""Which GPUs a job's numbers mean, whether that is certain, and whether Slurm has more GPUs than the node."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_health.slurm import gpu_count, slurm_conf
from gpu_health.slurm import job as numbering
from gpu_health.slurm.job import Job
from gpu_health.slurm.settings import UNKNOWN_NUMBERING
from status_documents import gpu, instance, status

SHUFFLED = [gpu(0, minor=2), gpu(1, minor=0), gpu(2, minor=1)]
IN_ORDER = [gpu(0, minor=0), gpu(1, minor=1), gpu(2, minor=2)]
ONE_SILENT = [gpu(0, minor=0), gpu(1, uuid=""), gpu(2, minor=2)]  # lost before it told its names
WITH_MIG = [gpu(0, minor=0, instances=[instance("MIG-a"), instance("MIG-b")]), gpu(1, minor=1)]
FILES = "Name=gpu File=/dev/nvidia[0-2]"
TYPES = "Name=gpu Type=a File=/dev/nvidia[0-1]\nName=gpu Type=b File=/dev/nvidia2"


@pytest.fixture
def read(tmp_path):
    def read(gres_conf="", gres="gpu:3", slurm="", plugin="task/affinity,task/cgroup", cgroup="ConstrainDevices=yes"):
        nodes = slurm or f"NodeName=n[01-09] CPUs=2 Gres={gres}\n"
        (tmp_path / "slurm.conf").write_text(f"TaskPlugin={plugin}\n{nodes}")
        (tmp_path / "cgroup.conf").write_text(cgroup)
        (tmp_path / "gres.conf").write_text(gres_conf)
        return slurm_conf.read(str(tmp_path / "slurm.conf"), "n07")

    return read


def meant(allotment):
    """Such as "0 1?" for cards 0 and 1, in doubt."""
    return " ".join(name.removeprefix("GPU-") for name in allotment.names) + "?" * (not allotment.is_certain)


@pytest.mark.parametrize(
    ("gpus", "gres_conf", "gres", "numbers", "expected"),
    [
        (SHUFFLED, FILES, "gpu:3", [0], "1"),
        (SHUFFLED, "Name=gpu File=/dev/nvidia[1-2]", "gpu:2", [0], "2"),
        (SHUFFLED, "Name=gpu File=/dev/nvidia2\nName=gpu File=/dev/nvidia[0-1]", "gpu:3", [0], "0"),
        (SHUFFLED, TYPES, "gpu:a:2,gpu:b:1", [0], "1"),
        (SHUFFLED, TYPES, "gpu:b:1,gpu:a:2", [0], "0"),
        (SHUFFLED, f"NodeName=x1 Name=gpu File=/dev/nvidia2\nNodeName=m1,n[05-08] {FILES}", "gpu:3", [0], "1"),
        (SHUFFLED, 'name=GPU \\\n  file="/dev/nvidia[0-2]" # File=/dev/nvidia2\r\n', "gpu:3", [0], "1"),
        (SHUFFLED, "AutoDetect=nvml", "gpu:h100:3", [0], "0"),
        (SHUFFLED, "AutoDetect=nvidia", "gpu:3", [0], "1"),
        (SHUFFLED, "AutoDetect=full", "gpu:3", [0], "0 1?"),
        (IN_ORDER, "AutoDetect=full", "gpu:3", [0], "0"),
        (SHUFFLED, f"AutoDetect=nvml\nNodeName=n07 AutoDetect=off {FILES}", "gpu:3", [0], "1"),
        (SHUFFLED, f"AutoDetect=nvml\n{FILES}", "gpu:3", [0], "0 1?"),
        (IN_ORDER, f"AutoDetect=nvml\n{FILES}", "gpu:3", [0], "0"),
        (IN_ORDER, "AutoDetect=nvml", "gpu:2", [0], "0?"),  # Slurm leaves one out
        (IN_ORDER, "AutoDetect=nvml", "gpu:4", [0], "0?"),  # one is gone
        (IN_ORDER, "Name=gpu File=/dev/tty[0-2]", "gpu:3", [0], "0?"),
        (IN_ORDER, "Name=gpu File=/dev/nvidia[0-x]", "gpu:3", [0], "0?"),
        (SHUFFLED, "", "gpu:3", [0], "0 1?"),
        (SHUFFLED, "", "gpu:3", [0, 1, 2], "0 1 2"),
        (ONE_SILENT, FILES, "gpu:3", [1], "0000:1a:00.0?"),
        (ONE_SILENT, FILES, "gpu:3", [2], "2"),
        (WITH_MIG, "AutoDetect=nvml", "gpu:1g.10gb:2,gpu:h100:1", [2], "1"),
        (WITH_MIG, "AutoDetect=nvml", "gpu:1g.10gb:2,gpu:h100:1", [1], "0?"),
        (WITH_MIG, "", "gpu:3", [1], "0 1?"),
    ],
)
def test_the_numbering_is_learnt_from_slurms_configuration(read, gpus, gres_conf, gres, numbers, expected):
    assert (
        meant(numbering.find_job_gpus(Job("77", numbers=tuple(numbers)), gpus, ["auto"], read(gres_conf, gres)))
        == expected
    )


@pytest.mark.parametrize(
    ("gpus", "setting", "number", "expected"),
    [
        (SHUFFLED, "device-files", 0, "1"),
        (SHUFFLED, "pci", 0, "0"),
        (SHUFFLED[1:], "pci", 0, "1 2?"),  # the bus has closed up, and Slurm's list has not
        (SHUFFLED, "either", 0, "0 1?"),
        (IN_ORDER, "either", 1, "1"),
        (IN_ORDER, "either", 7, "?"),
        (SHUFFLED, "/dev/nvidia1 /dev/nvidia2", 0, "2"),
        (SHUFFLED, "0000:2a:00.0 0000:1a:00.0", 1, "1"),
        (IN_ORDER, "/dev/nvidia1", 1, "?"),
        (WITH_MIG, "pci", 1, "0 1?"),
        (WITH_MIG, "/dev/nvidia0 /dev/nvidia0 /dev/nvidia1", 1, "0?"),
        (WITH_MIG, "mig-a mig-b /dev/nvidia1", 1, "MIG-b"),
    ],
)
def test_a_setting_says_what_the_configuration_does_not(read, gpus, setting, number, expected):
    assert meant(numbering.find_job_gpus(Job("77", numbers=(number,)), gpus, setting.split(), read())) == expected


@pytest.mark.parametrize(("visible", "expected"), [("MIG-b", "MIG-b"), ("GPU-1", "1"), ("MIG-GPU-0/7/0", None)])
def test_uuids_need_no_numbering(read, visible, expected):
    gpus = [gpu(0, instances=[instance("MIG-b")]), gpu(1)]
    job = Job.from_environment({"SLURM_JOB_GPUS": "5", "CUDA_VISIBLE_DEVICES": visible})
    assert meant(numbering.find_job_gpus(job, gpus, ["auto"], read())) == (expected or "MIG-b")


def test_slurm_before_21_08_gives_the_numbers_of_device_files(read):
    job = Job.from_environment({"CUDA_VISIBLE_DEVICES": "1"})
    assert (
        meant(numbering.find_job_gpus(job, SHUFFLED, ["auto"], read("Name=gpu File=/dev/nvidia[1-2]", "gpu:2"))) == "2"
    )


@pytest.mark.parametrize("setting", ["auto", "either"])
@pytest.mark.parametrize("open_devices", [{"cgroup": ""}, {"cgroup": "ConstrainDevices=no"}, {"plugin": "task/none"}])
def test_a_job_that_is_not_confined_may_get_any_gpu(read, setting, open_devices):
    def find(*numbers, setting=setting):
        return meant(numbering.find_job_gpus(Job("77", numbers=numbers), IN_ORDER, [setting], conf))

    conf = read(FILES, **open_devices)
    assert (find(0), find(0, 1, 2), find(0, setting="pci")) == ("0 1 2?", "0 1 2", "0")


@pytest.mark.parametrize(("found", "setting"), [(False, "auto"), (True, UNKNOWN_NUMBERING)])
def test_without_slurm_conf_or_a_readable_setting_a_number_may_mean_any_gpu(read, found, setting):
    conf = read(FILES) if found else slurm_conf.read("/nonexistent/slurm.conf", "n07")
    assert meant(numbering.find_job_gpus(Job("77", numbers=(0,)), IN_ORDER, [setting], conf)) == "0 1 2?"


def test_links_in_gres_conf_mean_the_gpus_that_they_lead_to(read, tmp_path):
    (tmp_path / "nvidia1").symlink_to(os.devnull)
    (tmp_path / "gpu0").symlink_to("nvidia0")  # a link to a link, whose own name misleads
    (tmp_path / "nvidia0").symlink_to(tmp_path / "absent/nvidia2")
    (tmp_path / "gpu1").symlink_to("nvidia1")
    (tmp_path / "gpu2").symlink_to("gpu2")
    files = read(f"Name=gpu File={tmp_path}/gpu[0-2]").files
    assert files == ["/dev/nvidia2", "/dev/nvidia1", f"{tmp_path}/gpu2"]


def test_inside_its_cgroup_a_job_has_the_gpus_that_it_sees(read):
    def find_job_gpus(visible, *numbers, **changes):
        allotment = numbering.find_gpus_inside_job(Job("77", numbers=numbers), visible, read(FILES, **changes))
        return allotment and meant(allotment)

    assert find_job_gpus([gpu(2, index=0)], 0) == find_job_gpus([gpu(2, index=0)], 5) == "2"
    assert find_job_gpus([gpu(2, index=0)], 0, 1) == "2?"
    assert find_job_gpus(SHUFFLED, 0) is None
    assert find_job_gpus([gpu(2, index=0)], 0, cgroup="ConstrainCores=yes") is None


BLIND = status(conditions=["no_permission"])
EXPECTS_GPUS = status(conditions=["gpu_missing"])
MIG_FILES = "Name=gpu MultipleFiles=/dev/nvidia0,/dev/cap1\nName=gpu MultipleFiles=/dev/nvidia0,/dev/cap2"


@pytest.mark.parametrize(
    ("gres_conf", "gres", "node", "expected"),
    [
        (FILES, "gpu:3", status(), True),
        ("AutoDetect=nvml", "gpu:3", status(), True),
        ("AutoDetect=nvml", "", EXPECTS_GPUS, False),
        (FILES, "gpu:3", BLIND, False),
        (FILES, "gpu:3", status() | {"ready": False}, False),
        ("", "gpu:3", status(), False),
        ("", "gpu:3", EXPECTS_GPUS, True),
        ("AutoDetect=full", "gpu:3", EXPECTS_GPUS, False),
        ("Name=gpu File=/dev/dri/renderD[128-130]", "gpu:3", EXPECTS_GPUS, False),
    ],
)
def test_a_node_without_nvidia_gpus_has_lost_them_only_if_it_should_have_some(read, gres_conf, gres, node, expected):
    assert gpu_count.has_lost_all(node, read(gres_conf, gres)) == expected


@pytest.mark.parametrize(
    ("gres_conf", "gres", "gpus", "expected"),
    [
        (FILES, "gpu:3", IN_ORDER, False),
        (FILES, "gpu:3", IN_ORDER[:2], True),
        (FILES, "gpu:2", IN_ORDER[:2], False),
        ("AutoDetect=full", "gpu:a:2,gpu:b:1,shard:24", IN_ORDER[:2], True),
        ("Name=gpu File=/dev/nvidia0\n" * 3, "gpu:3", IN_ORDER[:1], False),  # one card for three jobs
        ("Name=gpu File=/dev/tty[0-7]", "gpu:8", IN_ORDER, False),
        ("Name=gpu File=/dev/nvidia0\nName=gpu File=/dev/dri/renderD128", "gpu:2", IN_ORDER[:1], False),
        ("AutoDetect=nvml", "gpu:3", WITH_MIG, False),
        ("AutoDetect=nvml", "gpu:4", WITH_MIG, True),
        ("AutoDetect=nvml", "gpu:7", [gpu(0, state="unknown")], False),  # it may have seven MIG instances
        (MIG_FILES, "gpu:2", [gpu(0, instances=[instance("MIG-a")])], True),
        (MIG_FILES, "gpu:2", WITH_MIG[:1], False),
    ],
)
def test_slurms_own_count_shows_a_missing_gpu(read, gres_conf, gres, gpus, expected):
    assert gpu_count.is_short(status(*gpus), read(gres_conf, gres)) == expected


@pytest.mark.parametrize(
    ("gres_conf", "slurm", "is_shared"),
    [
        (FILES, "NodeName=n07 Gres=gpu:3\nNodeName=n08 Gres=gpu:3,shard:24", False),
        (FILES, "NodeName=DEFAULT Gres=gpu:3,shard:24\nNodeName=n07", True),
        (FILES, "NodeName=n07 Gres=gpu:3,mps:1K", True),
        (f"{FILES}\nName=mps Count=300", "NodeName=n07 Gres=gpu:3", True),
        (FILES, "NodeName=n08 Gres=gpu:3", True),  # not known
    ],
)
def test_shards_and_mps_share_gpus(read, gres_conf, slurm, is_shared):
    assert read(gres_conf, slurm=slurm).shares_gpus == is_shared


def test_included_files_count_and_a_loop_ends(read, tmp_path):
    (tmp_path / "nodes.conf").write_text("NodeName=n07 Gres=gpu:h100:no_consume:3\nInclude nodes.conf\n")
    conf = read(slurm="include node*.conf\n")
    assert conf.resources == (("gpu", "h100", 3),)


def test_a_bom_and_a_comment_that_is_not_utf_8_do_no_harm(tmp_path):
    (tmp_path / "slurm.conf").write_bytes(b"\xef\xbb\xbfNodeName=n[00001-60000] Gres=gpu:3 # caf\xe9\r\n")
    assert slurm_conf.read(str(tmp_path / "slurm.conf"), "n59999").resources == (("gpu", "", 3),)


@given(
    st.lists(
        st.sampled_from([*'=,:[]-\n\\"# (1', "NodeName=n07 ", "Name=gpu ", "File=", "Gres=", "gpu", "/dev/nvidia"])
    )
)
def test_no_configuration_makes_the_wrong_kind_of_answer(tmp_path_factory, words):
    folder = tmp_path_factory.getbasetemp()
    for name in ("slurm.conf", "gres.conf"):
        (folder / name).write_text("TaskPlugin=task/cgroup\n" + "".join(words))
    (folder / "cgroup.conf").write_text("ConstrainDevices=yes\n")
    conf = slurm_conf.read(str(folder / "slurm.conf"), "n07")
    allotment = numbering.find_job_gpus(Job("77", numbers=(0,)), SHUFFLED, ["auto"], conf)
    assert len(allotment.names) == 1 or not allotment.is_certain
