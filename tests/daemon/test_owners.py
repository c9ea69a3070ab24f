"""Who holds a GPU, and who has been given one."""

import concurrent.futures
import contextlib
import json
import os
import re
import tempfile

import grpc
import pytest

from gpu_health.sources.allocations import read_pods
from gpu_health.sources.host import parse_cgroup
from rig import JOB, becomes

POD = "0b9c6d1e-2f3a-4b5c-8d7e-9f0a1b2c3d4e"
SYSTEMD_POD = f"kubepods-burstable.slice/kubepods-burstable-pod{POD.replace('-', '_')}.slice"


def slurm(job):
    return f"0::/system.slice/slurmstepd.scope/job_{job}/step_0/user/task_0"


@pytest.mark.parametrize(
    ("cgroup", "job", "pod"),
    [
        (slurm(4711), "4711", ""),
        ("0::/system.slice/n1_slurmstepd.scope/job_9/step_extern/user/task_0", "9", ""),
        ("0::/hpc.slice/slurmstepd.scope/sEKNKTV3WPV500/step_0/user/task_0", "sEKNKTV3WPV500", ""),
        ("1:name=systemd:/system.slice/slurmd.service\n5:devices:/slurm_n1/uid_7/job_12/step_batch", "12", ""),
        (f"0::/kubepods.slice/{SYSTEMD_POD}/cri-containerd-{'a' * 64}.scope", "", POD),
        (f"0::/../../pod{POD}/{'a' * 64}", "", POD),
        (f"4:cpu:/kubepods/besteffort/pod{'b' * 32}/{'a' * 64}", "", "b" * 32),
        (f"0::/kubepods/pod{POD}/x/system.slice/slurmstepd.scope/job_3/step_0", "3", POD),
        ("0::/user.slice/user-1000.slice/job_5.scope", "", ""),
        ("0::/system.slice/slurmstepd.scope/system", "", ""),
    ],
)
def test_cgroup_paths(cgroup, job, pod):
    assert parse_cgroup(cgroup + "\n") == (job, pod)


@pytest.mark.slow
@pytest.mark.parametrize("names", [False, True])
def test_owners_are_summed_and_named_only_on_request(node, names):
    for pid in (JOB, JOB + 1):
        node.process(pid, "my-big-idea", slurm(4711))
    (node.procfs / str(JOB) / "cmdline").write_text("train.py\0--token=secret-words\0")
    node.set(0, mode="exclusive_process", processes=[(JOB, 1000, None), (JOB + 1, 500, None), (JOB + 2, 9, None)])
    exporter = node.start(*(["--owners.names"] if names else []))
    owner = {"slurm_job": "4711", "user": "root" if names else "", "process": "my-big-idea" if names else ""}
    becomes(lambda: exporter.value("gpu_owner_memory_bytes", **owner), 1500 * 2**20)
    assert exporter.value("gpu_owner_processes") == 3
    assert exporter.status()["gpus"][0]["processes"][2]["pid"] == JOB + 2  # though it has gone
    pages = [exporter.get(path).body for path in ("/", "/status.json", "/metrics")]
    assert [b"my-big-idea" in page for page in pages] == [names] * 3
    assert not any(b"train.py" in page or b"secret-words" in page for page in pages)


@pytest.mark.slow
def test_a_sandboxs_init_is_named_in_no_output(node):
    node.process(2, "sh")
    node.process(1, "dumb-init", slurm(4711))
    node.set(0, mode="exclusive_process", processes=[(1, 1000, None)])
    exporter = node.start("--owners.names")
    becomes(lambda: exporter.verdict(0), "busy exclusive_held exclusive_mode")
    assert [process["pid"] for process in exporter.status()["gpus"][0]["processes"]] == [None]
    outputs = [exporter.get(path).body.decode() for path in ("/", "/status.json")]
    outputs += [node.command(name).stdout for name in ("check", "doctor")]
    for output in outputs:
        assert "be identified from here" in output
        assert not re.search(r"dumb-init|job 4711|pid 1\b|-p 1\b", output)
    assert exporter.labels("gpu_owner_processes", "slurm_job") <= {""}


def test_owners_past_sixteen_fold_into_other(node):
    for job in range(100):
        node.process(JOB + job, "python", slurm(job))
    node.set(0, processes=[(JOB + job, 100 + job, None) for job in range(100)])
    exporter = node.start()
    assert exporter.labels("gpu_owner_processes", "slurm_job") == {"other", *map(str, range(84, 100))}
    assert exporter.value("gpu_owner_processes", slurm_job="other") == 84


def test_it_says_when_it_cannot_see_the_hosts_processes(node):
    node.process(2, "sh")
    exporter = node.start()
    assert (exporter.value("gpu_exporter_sees_host_processes"), exporter.verdicts()) == (0, ["ready"] * 2)
    assert b"--pid host" in exporter.get("/").body and "--pid host" in exporter.log.read_text()


def test_job_mapping_folder(node, tmp_path):
    folder = tmp_path / "jobs"
    node.set(1, mig=True, instances=2)
    exporter = node.start(f"--owners.job-mapping-dir={folder}")
    becomes(lambda: exporter.value("gpu_exporter_source_up", source="job_mapping"), 0)
    folder.mkdir()
    (folder / "0").write_bytes(b"\xef\xbb\xbf11\r\n\r\n12\r\n11\r\n")
    (folder / "1.8").write_text("13")
    (folder / "notes.txt").write_text("14")

    def given():
        found = exporter.series("gpu_allocation_info")
        return {(each.labels["gpu"], "mig_uuid" in each.labels, each.labels["slurm_job"]) for each in found}

    becomes(given, {("0", False, "11"), ("0", False, "12"), ("1", True, "13")})


def field(number, *parts):
    """Protobuf's wire format by hand, so that the test doesn't share the product's schema."""
    body = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    length = bytes([len(body)]) if len(body) < 128 else bytes([len(body) & 127 | 128, len(body) >> 7])
    return bytes([number << 3 | 2]) + length + body


def pod(name, resource, device):
    container = field(3, field(1, "main"), field(2, field(1, resource), field(2, device)), b"\x18\x05")
    return field(1, field(1, name), field(2, "team"), container)


def claiming(name, device, driver="gpu.nvidia.com"):
    cdi = field(1, field(1, f"k8s.{driver}/claim=uid-{device}"))
    claim = field(
        5, field(2, "claim"), field(3, "team"), field(4, cdi, field(2, driver), field(3, "n1"), field(4, device))
    )
    return field(1, field(1, name), field(2, "team"), field(3, field(1, "main"), claim))


@contextlib.contextmanager
def kubelet(answer):
    """The flag for a real gRPC server, which lists what `answer` returns."""
    methods = {"List": grpc.unary_unary_rpc_method_handler(lambda request, context: answer())}
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("v1.PodResourcesLister", methods)])
    with tempfile.TemporaryDirectory() as folder:  # short enough for a socket's path
        server.add_insecure_port(f"unix:{folder}/kubelet.sock")
        server.start()
        try:
            yield f"--owners.pod-resources={folder}/kubelet.sock"
        finally:
            server.stop(0).wait()


def link_log(folder, name, uid, at=0):
    """As the kubelet does. The log itself is not there, as in the exporter's pod."""
    folder.mkdir(exist_ok=True)
    link = folder / f"{name}_team_main-{uid.replace('-', '') * 2}.log"
    link.symlink_to(f"/var/log/pods/team_{name}_{uid}/main/0.log")
    os.utime(link, (at, at), follow_symlinks=False)


def uid(number):
    return f"{number:08x}{POD[8:]}"


def pods(owners):
    return [(each.get("pod_uid"), each.get("pod_namespace"), each.get("pod_name")) for each in owners]


def test_a_name_that_is_used_again_means_the_newest_pod(tmp_path):
    for number, at in enumerate([20, 30, 10]):
        link_log(tmp_path, "rank-0", uid(number), at)
    (tmp_path / "not-a-link.log").touch()
    (tmp_path / "elsewhere.log").symlink_to("/var/log/syslog")
    found = read_pods(tmp_path)
    assert found.keys() == {"team/rank-0", uid(0), uid(1), uid(2)}
    assert found["team/rank-0"] == found[uid(1)]


def test_each_process_on_a_shared_gpu_has_its_own_pod_also_in_an_xid(node, tmp_path):
    logs = tmp_path / "containers"
    # "stray" was given nothing, and runs on the GPU that only "d" was given.
    for number, (name, slot) in enumerate({"a": 0, "b": 0, "d": 1, "stray": 1}.items()):
        link_log(logs, name, uid(number))
        node.process(JOB + number, "python", f"0::/kubepods/pod{uid(number)}/{'a' * 64}")
        node.run(slot, JOB + number, 900)
    link_log(logs, "idle", uid(9))
    answer = b"".join(pod(name, "nvidia.com/gpu", f"{node.gpus[0]['uuid']}::{n}") for n, name in enumerate("ab"))
    answer += pod("idle", "nvidia.com/gpu", "nvidia1/vgpu2") + pod("d", "nvidia.com/gpu", "nvidia0/vgpu0")  # GKE's
    sharing = [(uid(0), "team", "a"), (uid(1), "team", "b"), (uid(9), "team", "idle")]
    with kubelet(lambda: answer) as flag:
        exporter = node.start(flag, f"--owners.container-logs={logs}")
        becomes(lambda: pods(exporter.status()["gpus"][0]["allocations"]), sharing)
        exporter.after_polls()
        first, second = exporter.status()["gpus"]
        assert pods(first["processes"]) == sharing[:2]
        assert [each["pod_name"] for each in second["processes"]] == ["d", "stray"]
        node.xid(0, 95)

        def hit():
            events = json.loads(exporter.get("/history.json").body)["events"]
            return sorted(pods(owner for event in events if event["xid"] == 95 for owner in event["owners"]))

        becomes(hit, sharing)
        becomes(lambda: [each in sharing for each in pods(exporter.status()["recent_xids"])], [True])


def test_dra_claims_name_gpus_by_minor_number_and_instances_by_placement(node):
    node.set(1, mig=True, instances=3)  # its minor number is 0, and they start at slices 4, 5 and 6
    answer = (
        claiming("whole", "gpu-1")
        + claiming("new-name", "gpu-0-mig-1g10gb-19-6")
        + claiming("old-name", "gpu-0-mig-19-4-1")
        + claiming("other-vendor", "gpu-1", "gpu.example.com")
        + claiming("nvidia-dcgm-exporter-dra-x7k2p", "gpu-1")
        + claiming("ourselves", "gpu-1")
    )
    in_a_pod = {"container": "gpu-health-exporter", "KUBERNETES_SERVICE_HOST": "127.0.0.1", "POD_NAME": "ourselves"}
    with kubelet(lambda: answer) as flag:
        exporter = node.start(flag, env=in_a_pod)

        def given():
            first, second = exporter.status()["gpus"]
            return [
                [each["pod_name"] for each in device["allocations"]] for device in (first, *second["mig_instances"])
            ]

        becomes(given, [["whole"], ["old-name"], [], ["new-name"]])


def test_pod_names_from_a_real_grpc_server(node):
    node.process(JOB, "python", f"0::/kubepods/pod{POD}/{'a' * 64}")
    node.run(0, JOB, 900)
    first, second = (gpu["uuid"] for gpu in node.gpus)
    answer = (
        pod("train", "nvidia.com/gpu", first)
        + pod("idle", "nvidia.com/gpu", f"{second}::3")
        + pod("net", "rdma/hca", "1")
    )
    with kubelet(lambda: answer) as flag:
        exporter = node.start(flag)
        owner = {"pod_uid": POD, "pod_namespace": "team", "pod_name": "train"}
        becomes(lambda: exporter.value("gpu_owner_processes", **owner), 1)
        assert exporter.labels("gpu_allocation_info", "pod_name", gpu=1) == {"idle"}
        assert exporter.value("gpu_node_namespace_gpus", pod_namespace="team") == 2
        usual, answer = answer, pod("x" * 4096, "nvidia.com/gpu", first) * 4096  # past 16 MiB
        becomes(lambda: exporter.value("gpu_exporter_source_up", source="pod_resources"), 0)
        answer = usual
        becomes(lambda: exporter.value("gpu_exporter_source_up", source="pod_resources"), 1)
    becomes(lambda: exporter.value("gpu_exporter_source_up", source="pod_resources"), 0)
    assert (exporter.value("gpu_allocation_info"), exporter.verdicts()) == (None, ["ready"] * 2)
