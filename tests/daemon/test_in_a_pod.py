"""The real program, with the environment and the procfs that it has in its pod."""

import tarfile

import pytest

from rig import becomes

IN_A_POD = {
    "container": "gpu-health-exporter",
    "KUBERNETES_SERVICE_HOST": "127.0.0.1",
    "NODE_NAME": "gpu-7.example",
    "POD_NAME": "exporter-x7k2p",
    "POD_NAMESPACE": "monitoring",
}


@pytest.mark.slow
def test_it_goes_by_the_nodes_name_and_its_fixes_by_the_pods(node):
    node.set(1, mode="prohibited")
    (node.procfs / "self").mkdir()
    (node.procfs / "self/status").write_text("CapEff:\t000001ffffffffff\n")
    exporter = node.start(env=IN_A_POD)
    assert exporter.status()["node"] == "gpu-7.example"
    assert b"gpu-7.example" in exporter.get("/").body.partition(b"<title>")[2].partition(b"</title>")[0]
    (step,) = exporter.condition("compute_prohibited")["steps"]
    assert step["command"] == "kubectl exec -n monitoring exporter-x7k2p -- nvidia-smi -i 0000:28:00.0 -c DEFAULT"
    node.command("bundle", f"--output={node.folder}/bundle.tar.gz", env=IN_A_POD)
    with tarfile.open(node.folder / "bundle.tar.gz") as bundle:
        assert bundle.getnames()[0].startswith("gpu-bundle-gpu-7-")


def test_without_the_libraries_the_install_is_wrong_until_they_come(node):
    node.fail(None, nvmlInitWithFlags=12)
    exporter = node.start(env=IN_A_POD)
    assert (exporter.node_reasons(), exporter.verdicts()) == ({"misinstalled"}, ["unknown"] * 2)
    node.fail(None, nvmlInitWithFlags=None)
    becomes(exporter.verdicts, ["ready"] * 2)


def test_mig_instances_are_missing_only_if_the_kernel_module_has_none(node):
    driver = node.procfs / "driver/nvidia"
    driver.mkdir(parents=True)
    (driver / "params").write_text("ModifyDeviceFiles: 0\n")  # all that the runtime's hook leaves there
    node.set(1, mig=True)
    exporter = node.start(env=IN_A_POD)
    assert exporter.verdicts() == ["ready", "unknown no_permission"]
    assert "privileged=true" in exporter.condition("no_permission")["fix"]
    instances = driver / "capabilities/gpu0/mig"
    (instances / "gi7").mkdir(parents=True)  # a GPU instance alone runs nothing
    becomes(exporter.verdicts, ["ready", "unavailable mig_no_instances"])
    for name in ("gi7/ci0", "gi8/ci0"):
        (instances / name).mkdir(parents=True)
    for shown, words in {0: "see none", 1: "see 1"}.items():
        node.set(1, instances=shown)
        becomes(lambda: words in (exporter.condition("no_permission") or {}).get("message", ""), True)  # noqa: B023
        assert exporter.verdicts() == ["ready", "unknown no_permission"]
    node.set(1, instances=2)
    becomes(exporter.verdicts, ["ready"] * 2)


def test_a_mismatch_is_the_nodes_until_the_module_changes_under_the_pod(node):
    node.fail(None, nvmlInitWithFlags=18)
    exporter = node.start(env=IN_A_POD)
    assert exporter.node_reasons() == {"driver_mismatch"}
    node.configure(driver="999.1.2")
    becomes(exporter.node_reasons, {"misinstalled"})


def test_an_upgrade_of_the_hosts_library_is_found_though_the_pod_keeps_its_own(node):
    def install(version):
        (folder / "new").symlink_to(f"libnvidia-ml.so.{version}")
        (folder / "new").replace(folder / "libnvidia-ml.so.1")

    folder = node.procfs / "1/root/usr/lib64"
    folder.mkdir(parents=True)
    hosts = ["31 1 0:35 /home /home", "32 1 8:1 / /boot", "30 1 0:35 /root /"]  # as with Btrfs's subvolumes
    (node.procfs / "1/mountinfo").write_text("".join(f"{mount} rw - btrfs /dev/sda3 rw\n" for mount in hosts))
    (node.procfs / "self").mkdir()
    ours = "/root/usr/lib64/libnvidia-ml.so.570.86.15//deleted /usr/lib/libnvidia-ml.so.570.86.15"
    (node.procfs / "self/mountinfo").write_text(f"72 52 0:35 {ours} ro - btrfs /dev/sda3 rw\n")
    node.configure(driver="570.86.15")
    exporter = node.start(env=IN_A_POD)
    assert exporter.verdicts() == ["ready"] * 2  # it may not look, or the package is being unpacked
    install("580.65.06")
    becomes(exporter.node_reasons, {"driver_mismatch"})
    assert exporter.verdicts() == ["unavailable"] * 2
    install("570.86.15")
    becomes(exporter.verdicts, ["ready"] * 2)


@pytest.mark.slow
def test_doctor_a_slurm_job_and_docker_get_no_fix_of_the_charts(node):
    def speaks_of_the_chart(command, environment):
        output = node.command(command, "--format=json", env=environment).stdout
        assert '"reason"' in output
        return any(word in output for word in ("misinstalled", "kubectl", "Helm"))

    node.fail(None, nvmlInitWithFlags=12)
    assert speaks_of_the_chart("check", IN_A_POD)
    assert not speaks_of_the_chart("doctor", IN_A_POD)
    assert not speaks_of_the_chart("check", IN_A_POD | {"KUBERNETES_SERVICE_HOST": ""})
    (node.procfs / "self").mkdir()
    (node.procfs / "self/cgroup").write_text("0::/system.slice/slurmstepd.scope/job_77/step_0\n")
    assert not speaks_of_the_chart("check", IN_A_POD)
