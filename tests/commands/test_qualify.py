"""`qualify` as a real process on the simulator, where its kernels really run. Only Slurm's commands are stand-ins."""

import concurrent.futures
import contextlib
import json
import pty
import select
import signal
import subprocess
import tempfile

import grpc
import pytest

from gpu_health.state import qualify_results
from gpu_health.state.folder import StateFolder
from processes import alive, family
from rig import JOB, PATIENCE, becomes, environment, run, soon
from slurm_site import in_job

SINFO = """\
#!/bin/sh
cat "${0%/*}/standing"
"""
SCONTROL = """\
#!/bin/sh
case $1:$2 in
listpids:) cat "${0%/*}/steps" ;;
show:aliases) echo n1 ;;
*) echo "Unable to contact slurm controller" >&2; exit 1 ;;
esac
"""
NO_SCHEDULER = dict.fromkeys(
    ("SLURMD_NODENAME", "SLURM_JOB_ID", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "KUBERNETES_SERVICE_HOST"), ""
)


class Qualify:
    """Runs on one node. Whatever this machine has of Slurm is never asked."""

    def __init__(self, node):
        self.node, self.slurm, self.started = node, node.folder / "slurm", []
        self.slurm.mkdir()
        (self.slurm / "hooks.conf").write_text(f"path = {self.slurm}\n")

    def start(self, *flags, env=None, stderr=subprocess.PIPE):
        """For an hour, unless the flags say otherwise."""
        usual = [f"--slurm.config={self.slurm}/hooks.conf", "--for=1h", "--format=json", "--probe.timeout=60s"]
        command = [*self.node.program, "qualify", *self.node.paths(), *usual, *flags]
        env = environment(NO_SCHEDULER | (env or {}))
        self.started.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=stderr, text=True))
        return self.started[-1]

    def under_way(self, *flags, **options):
        """Once each GPU has been under test for a few polls."""
        earlier = len(self.node.journal("context"))
        process = self.start("--for=9m", "--poll.interval=100ms", *flags, **options)
        becomes(lambda: len(self.node.journal("context")) - earlier, len(self.node.gpus))
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(3)
        assert process.returncode is None
        return process

    def finish(self, process):
        output, errors = process.communicate(timeout=3 * PATIENCE)
        assert not errors
        if not self.node.exporters:
            becomes(self.node.driver_users, set())
        self.status = process.returncode
        self.document = json.loads(output)
        self.summary, self.gpus = self.document["summary"], self.document["gpus"]
        return [f"{gpu['outcome']} {gpu['cause']}".strip() for gpu in self.gpus]

    def __call__(self, *flags, **options):
        """The shortest run there is. Returns each outcome with its cause."""
        return self.finish(self.start("--for=1ms", *flags, **options))

    def during(self, change, *flags):
        """The shortest run, in which `change` is called while the first kernel of each GPU runs."""
        earlier = len(self.node.journal("hang"))
        self.node.fail(None, cuLaunchKernel="hang")
        process = self.start("--for=1ms", *flags)
        soon(lambda: len(self.node.journal("hang")) > earlier)
        change()
        self.node.fail(None, cuLaunchKernel=None)
        return self.finish(process)

    def is_refused(self, why, *flags, **options):
        assert self(*flags, **options) == []
        assert (self.status, self.node.journal("cuda_init")) == (3, [])
        return why in self.summary

    def gives_way(self, process, why):
        assert self.finish(process) == ["cant_tell interrupted"] * len(self.node.gpus)
        assert self.status == 3
        return why in self.summary

    def on_slurm(self, state, gres="gpu:2", jobs=()):
        self.node.process(300, "slurmd")
        (self.slurm / "hooks.conf").write_text(f"path = {self.slurm}:/bin\nslurm-conf = {self.slurm}/slurm.conf\n")
        rows = "".join(f"4242 {job} batch 0 0\n" for job in jobs)
        files = {
            "slurm.conf": f"NodeName=n1 Gres={gres}\n",
            "gres.conf": "Name=gpu File=/dev/nvidia[0-1]\n",
            "standing": f"{state}|{gres}|repair\n" if state else "",
            "steps": f"PID JOBID STEPID LOCALID GLOBALID\n{rows}",
        }
        for name, text in files.items():
            (self.slurm / name).write_text(text)
        for name, text in {"sinfo": SINFO, "scontrol": SCONTROL}.items():
            if not (self.slurm / name).exists():
                (self.slurm / name).write_text(text)
                (self.slurm / name).chmod(0o755)

    def contexts(self):
        return {(entry["gpu"], entry["instance"]) for entry in self.node.journal("context")}


@pytest.fixture
def make_qualify(make_node):
    made = []

    def make(gpus):
        made.append(Qualify(make_node(gpus)))
        return made[-1]

    yield make
    for process in (process for each in made for process in each.started):
        with process:
            process.kill()


@pytest.fixture
def qualify(make_qualify):
    return make_qualify(2)


@pytest.fixture
def lone(make_qualify):
    return make_qualify(1)


# What it finds


def test_a_faulty_gpu_fails_a_sound_one_passes_and_one_in_use_is_left_alone(make_qualify):
    qualify = make_qualify(3)
    node = qualify.node
    node.set(1, stuck_bit=[30000, 3, 1])
    node.run(2, JOB, 600)
    assert qualify("--probe.in-use") == ["passed", "failed memory", "cant_tell in_use"]
    assert (qualify.status, qualify.summary) == (1, "failed: GPU 1: memory; can't tell: GPU 2: in_use; 1 passed")
    assert qualify.gpus[1]["memory"]["wrong"]["first"][0]["bits"] == [3]
    assert f"pid {JOB} (python" in qualify.gpus[2]["message"]
    assert qualify.contexts() == {(0, None), (1, None)}
    assert any("each part of the test must run at least once" in note for note in qualify.document["notes"])


@pytest.mark.slow
def test_each_fault_is_caught_and_named(make_qualify):
    qualify = make_qualify(7)
    node = qualify.node
    node.set(1, aliased=[40960, 20480, 64])
    node.set(2, bad_multiprocessor=[2, "tensor", 1])
    node.set(3, bad_link="from_gpu")
    node.fail(4, cuLaunchKernel=719)
    node.set(5, speed=0.7)
    assert qualify() == [
        *("passed", "failed memory", "failed compute", "failed host_link", "failed cuda_error", "slow speed", "passed")
    ]
    messages = [gpu["message"] for gpu in qualify.gpus]
    assert "Multiprocessor 2 of 4" in messages[2] and "tensor" in messages[2]
    assert "to the host" in messages[3]
    assert "CUDA_ERROR_LAUNCH_FAILED" in messages[4]
    assert "30% in memory" in messages[5]


@pytest.mark.slow
def test_errors_that_all_multiprocessors_make_alike_and_bad_shared_memory_fail_a_gpu(make_qualify):
    faults = [
        ({"bad_multiprocessor": ["all", "fp32", 1]}, "Every multiprocessor missed the known answer in 32-bit"),
        ({"bad_multiprocessor": ["all", "fp64", 1]}, "Every multiprocessor missed the known answer in 64-bit"),
        ({"bad_multiprocessor": ["all", "tensor", 1]}, "Every multiprocessor missed the known answer in tensor"),
        ({"bad_multiprocessor": ["all", "bf16", 1]}, "Every multiprocessor missed the known answer in BF16"),
        ({"bad_multiprocessor": [1, "bf16", 1]}, "Multiprocessor 1 of 4 differed from the others in BF16"),
        ({"stuck_shared_bit": [2, 500, 3, 1]}, "Multiprocessor 2 of 4 read wrong data from shared memory"),
        ({"stuck_shared_bit": ["all", 500, 3, 1]}, "Every multiprocessor read wrong data from shared memory"),
    ]
    qualify = make_qualify(len(faults) + 1)
    for slot, (fault, _) in enumerate(faults):
        qualify.node.set(slot, **fault)
    assert (qualify(), qualify.status) == (["failed compute"] * len(faults) + ["passed"], 1)
    for gpu, (_, words) in zip(qualify.gpus, faults, strict=False):
        assert words in gpu["message"]
    assert set(qualify.gpus[-1]["compute"]["known_answers"]) == {"fp32", "fp64", "bf16", "tensor", "shared_memory"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        ({"bad_multiprocessor": ["all", "fp32", 1]}, "failed compute"),
        ({"stuck_shared_bit": [2, 500, 3, 1]}, "failed compute"),
        ({"bad_multiprocessor": ["all", "tensor", 1]}, "cant_tell same_on_all"),
        ({"stuck_shared_bit": ["all", 500, 3, 1]}, "cant_tell same_on_all"),
    ],
)
def test_a_lone_gpu_neither_passes_nor_fails_on_what_a_mistake_in_the_test_could_explain(lone, fault, outcome):
    lone.node.set(0, **fault)
    assert lone() == [outcome]


@pytest.mark.slow
def test_a_card_without_bf16_passes_and_does_not_vouch_for_that_test(qualify):
    qualify.node.set(0, capability=75)
    qualify.node.set(1, bad_multiprocessor=["all", "bf16", 1])
    assert qualify() == ["passed", "cant_tell same_on_all"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("access", "path", "words"),
    [("stores", "kernel_stores", "on the sender wrote"), ("loads", "kernel_loads", "on the receiver read")],
)
def test_a_link_that_is_bad_only_for_kernels_is_named_with_its_path(make_qualify, access, path, words):
    qualify = make_qualify(3)
    qualify.node.set(0, bad_peer_access=[1, access])
    assert qualify() == ["cant_tell peer_link", "cant_tell peer_link", "passed"]
    assert words in qualify.gpus[0]["message"]
    assert [link["wrong"]["path"] for gpu in qualify.gpus for link in gpu["peers"] if link["wrong"]] == [path]
    qualify.node.set(0, bad_peer_access=None)
    for slot in (0, 1):
        qualify.node.set(slot, bad_peer_access=[2, access])
    assert qualify() == ["passed", "passed", "failed peer_link"]
    assert words in qualify.gpus[2]["message"]


@pytest.mark.slow
def test_a_failure_holds_until_a_later_pass_and_a_card_is_held_to_its_own_past(lone):
    def reasons():
        status = json.loads(lone.node.command("check", "--probe.interval=0", "--format=json").stdout)
        return [condition["reason"] for condition in status["gpus"][0]["conditions"]]

    lone.node.set(0, stuck_bit=[30000, 3, 1])
    assert (lone(), reasons()) == (["failed memory"], ["qualify_failed"])
    lone.node.repair(0)
    assert (lone(), lone.status, reasons()) == (["passed"], 0, [])
    lone.node.set(0, link_speed=0.5)
    assert (lone(), lone.status, reasons()) == (["slow speed"], 0, ["qualify_slow"])
    assert "its own earlier runs" in lone.gpus[0]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("has_daemon", [True, False])
def test_a_card_that_is_meant_to_be_slower_is_held_to_its_new_speed_after_clear(lone, has_daemon):
    if has_daemon:
        lone.node.start("--probe.interval=0")
    assert lone() == ["passed"]
    lone.node.set(0, link_speed=0.5)
    assert lone() == ["slow speed"]
    assert lone.node.command("clear").returncode == 0
    assert lone() == ["passed"]
    lone.node.set(0, link_speed=0.25)
    assert lone() == ["slow speed"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_wrong_data_outlasts_the_end_of_a_burn_in(qualify, name):
    def stored():
        return [(result.outcome, result.cause) for result in qualify_results.read(StateFolder(qualify.node.state))]

    qualify.node.set(1, stuck_bit=[30000, 3, 1])
    process = qualify.start("--for=8h")
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(15)  # for so long, the other might yet fail alike
    soon(stored)
    process.send_signal(signal.Signals[name])
    if name == "SIGINT":
        assert (qualify.finish(process), qualify.status) == (["cant_tell interrupted", "failed memory"], 1)
    process.wait()
    assert stored() == [("failed", "memory"), *[("cant_tell", "interrupted")] * (name == "SIGINT")]
    assert qualify.node.command("check", "--probe.interval=0").stdout.startswith("GPU 1: qualify_failed\n")


@pytest.mark.slow
def test_a_bad_link_names_the_pair_and_condemns_neither_end(make_qualify):
    qualify = make_qualify(3)
    qualify.node.set(0, bad_link=2)
    assert qualify() == ["cant_tell peer_link", "passed", "cant_tell peer_link"]
    assert "from GPU 0 to GPU 2" in qualify.gpus[2]["message"]
    assert qualify.status == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ({"cuModuleLoadData": 218}, "cant_tell cannot_run"),
        ({"cuLaunchKernel": 719}, "cant_tell same_on_all"),
        ({"cuCtxCreate": 2}, "cant_tell out_of_memory"),
    ],
)
def test_what_may_be_our_own_fault_condemns_nothing(qualify, faults, expected):
    qualify.node.fail(None, **faults)
    assert (qualify(), qualify.status) == ([expected] * 2, 3)
    assert qualify.node.command("check", "--probe.interval=0").returncode == 0


@pytest.mark.slow
def test_errors_that_only_nvml_and_the_kernel_log_show(make_qualify):
    qualify = make_qualify(3)
    node = qualify.node
    node.log(node.xid_line(2, 48), age=100)  # from before the repair, and older than fault.hold
    node.fail(None, cuLaunchKernel="hang")
    process = qualify.start("--for=1ms", "--fault.hold=1m")
    becomes(lambda: len(node.journal("hang")), 3)
    node.xid(0, 48)
    node.read(1, ecc_uncorrected=2)
    node.read(2, ecc_corrected=5, celsius=88)
    node.fail(None, cuLaunchKernel=None)
    assert qualify.finish(process) == ["failed xid", "failed ecc", "passed"]
    assert "ECC corrected 5 errors" in qualify.gpus[2]["message"]
    assert qualify.gpus[2]["watched"]["highest_temperature_celsius"] == 88


@pytest.mark.slow
def test_a_gpu_that_falls_off_the_bus_takes_no_healthy_one_with_it(make_qualify):
    qualify = make_qualify(4)
    node = qualify.node
    node.fail(None, cuLaunchKernel="hang")
    process = qualify.start("--for=1ms")
    becomes(lambda: len(node.journal("hang")), 4)
    node.log(node.xid_line(0, 79), node.xid_line(1, 74))
    node.fail(2, cuLaunchKernel=719)
    node.fail(None, cuLaunchKernel=None)
    assert qualify.finish(process) == ["failed xid", "cant_tell node_fault", "cant_tell node_fault", "passed"]
    assert "since GPU 0 was lost" in qualify.gpus[1]["message"]


@pytest.mark.slow
def test_a_gpu_that_comes_to_need_a_reset_does_not_pass(lone):
    lone.node.fail(None, cuLaunchKernel="hang")
    process = lone.start("--for=1ms")
    soon(lambda: lone.node.journal("hang"))
    lone.node.read(0, recovery_action=1)
    lone.node.fail(None, cuLaunchKernel=None)
    assert lone.finish(process) == ["failed lost"]


@pytest.mark.slow
def test_mig_instances_are_tested_one_by_one(qualify):
    qualify.node.set(0, mig=True, instances=3, processes=[(JOB, 900, 1)])
    qualify.node.set(1, mig=True)
    assert qualify() == ["passed", "cant_tell in_use", "passed", "cant_tell mig_no_instances"]
    assert qualify.contexts() == {(0, 0), (0, 2)}
    last = qualify.gpus[2]["mig_uuid"]
    assert (qualify(f"--gpus={last}"), qualify.status, qualify.gpus[0]["mig_uuid"]) == (["passed"], 0, last)


@pytest.mark.slow
@pytest.mark.parametrize(("has_company", "expected"), [(False, "slow speed"), (True, "passed")])
def test_a_job_that_starts_on_another_gpu_may_be_why_the_copies_are_slow(qualify, has_company, expected):
    node = qualify.node
    assert qualify("--gpus=0") == ["passed"]
    node.set(0, link_speed=0.5)
    node.fail(0, cuLaunchKernel="hang")
    process = qualify.start("--for=1ms", "--gpus=0", "--poll.interval=50ms")
    soon(lambda: node.journal("hang"))
    if has_company:
        node.run(1, JOB, 600)
    node.fail(0, cuLaunchKernel=None)
    assert qualify.finish(process) == [expected]


@pytest.mark.slow
def test_a_vgpu_is_neither_failed_for_its_licence_nor_slow_for_the_other_guests(lone):
    lone.node.read(0, vgpu_licensed=0)
    assert (lone(), lone.contexts()) == (["cant_tell vgpu_unlicensed"], set())
    lone.node.read(0, vgpu_licensed=1)
    assert lone() == ["passed"]
    lone.node.set(0, speed=0.5)
    assert lone() == ["passed"]


@pytest.mark.slow
def test_it_keeps_clear_of_the_hosts_share_of_unified_memory(lone):
    lone.node.set(0, name="NVIDIA GH200 480GB")
    assert lone.is_refused("meminfo")
    (lone.node.procfs / "meminfo").write_text("MemTotal: 128 kB\nMemAvailable:   64 kB\n")
    assert lone() == ["passed"]
    assert lone.gpus[0]["memory"]["capped"] and 0 < lone.gpus[0]["memory"]["tested_bytes"] <= 32 * 1024
    (lone.node.procfs / "meminfo").write_text(
        "MemTotal: 1024 kB\nMemAvailable: 900 kB\n"
    )  # far more than CUDA has free
    assert lone() == ["cant_tell incomplete"] and "page cache" in lone.gpus[0]["message"]


@pytest.mark.slow
def test_memory_that_the_driver_keeps_from_the_host_is_tested_whole(lone):
    lone.node.set(0, name="NVIDIA GB200")
    (lone.node.procfs / "meminfo").write_text("MemTotal: 128 kB\nMemAvailable:   64 kB\n")
    (lone.node.procfs / "driver/nvidia").mkdir(parents=True, exist_ok=True)
    (lone.node.procfs / "driver/nvidia/params").write_text('CoherentGPUMemoryMode: "driver"\n')
    assert lone() == ["passed"]
    assert lone.gpus[0]["memory"]["tested_bytes"] >= 0.9 * lone.gpus[0]["memory"]["free_bytes"]


@pytest.mark.slow
def test_the_demo_shows_one_gpu_failing_and_one_slow_and_records_nothing(tmp_path):
    done = run("qualify", "--demo", f"--state.dir={tmp_path}", env={"STATE_DIRECTORY": str(tmp_path)})
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout.startswith("failed: GPU 2: memory; degraded: GPU 5: speed; 6 passed\n")
    assert "This is a demo" in done.stdout
    assert list(tmp_path.iterdir()) == []


# Bad cards that give right data

BAD_READINGS = {
    "failed remap": ({"remap_failed": 1}, "row_remap_failed", "could not be replaced"),
    "SRAM flag": ({"sram_threshold_exceeded": 1}, "memory_unrepairable", "SRAM errors exceed"),
    "corrected errors and a remap": ({"ecc_corrected": 5_000_000, "remap_pending": 1}, "memory_wear", "5,000,000"),
    "pending repair": ({"tpc_repair_pending": 1}, "memory_wear", "a TPC"),
    "slow counter": ({"exhausted_banks": 1}, "memory_wear", "without a spare row"),
    "PCIe replays": ({"pcie_replays": 900_000}, "pcie", "PCIe replays rose by 900,000"),
    "NVLink errors": ({"nvlink_errors": 50_000}, "nvlink", "CRC errors rose by 900,000"),
    "NVLinks": ({"nvlinks_up": 12}, "nvlink", "fell from 18 to 12"),
    "PCIe lanes": ({"pcie_width": 4}, "pcie", "fell from 16 to 4"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("readings", "cause", "words"), BAD_READINGS.values(), ids=BAD_READINGS)
def test_a_card_whose_readings_go_bad_fails_beside_one_that_passes(qualify, readings, cause, words):
    def change():
        qualify.node.read(0, ecc_corrected=9_000_020, pcie_replays=900_010, nvlink_errors=50_003)
        qualify.node.read(1, **readings)

    qualify.node.read(0, ecc_corrected=9_000_000, pcie_replays=900_000, nvlink_errors=50_000, remapped_rows=3)
    assert (qualify.during(change), qualify.status) == (["passed", f"failed {cause}"], 1)
    assert words in qualify.gpus[1]["message"]
    assert qualify.gpus[0]["watched"]["counter_growth"]["gpu_pcie_replays_total"] == 10


@pytest.mark.slow
@pytest.mark.parametrize("name", ["failed remap", "PCIe replays", "NVLink errors"])
def test_a_lone_card_fails_by_its_readings_too(lone, name):
    readings, cause, _ = BAD_READINGS[name]
    assert (lone.during(lambda: lone.node.read(0, **readings)), lone.status) == ([f"failed {cause}"], 1)


@pytest.mark.slow
def test_a_card_that_is_marked_for_replacement_fails_whether_or_not_it_can_be_tested(make_qualify):
    qualify = make_qualify(4)
    qualify.node.read(1, remap_failed=1)
    qualify.node.read(2, sram_threshold_exceeded=1)
    qualify.node.set(2, mig=True, instances=2)
    qualify.node.read(3, remap_failed=1, recovery_action=1)
    remap, sram = "failed row_remap_failed", "failed memory_unrepairable"
    assert (qualify(), qualify.status) == (["passed", remap, sram, sram, remap], 1)
    assert [gpu["tested"] for gpu in qualify.gpus] == [True] * 4 + [False]


@pytest.mark.slow
@pytest.mark.parametrize("recovery_action", [0, 1], ids=["tested", "not tested"])
def test_a_mark_is_not_excused_because_every_card_has_it(qualify, recovery_action):
    for slot in range(2):
        qualify.node.read(slot, remap_failed=1, recovery_action=recovery_action)
    assert (qualify(), qualify.status) == (["failed row_remap_failed"] * 2, 1)
    assert {result.uuid for result in qualify_results.read(StateFolder(qualify.node.state))} == {
        gpu["uuid"] for gpu in qualify.node.gpus
    }


@pytest.mark.slow
def test_a_card_that_awaits_a_reset_passes_only_after_it_or_if_the_site_says_so(lone):
    lone.node.read(0, remap_pending=1, remapped_rows=1)
    assert (lone(), lone.status) == (["cant_tell row_remap_pending"], 3)
    assert lone("--condition.action=row_remap_pending=investigate") == ["passed"]
    lone.node.read(0, remap_pending=0)
    assert lone() == ["passed"]


@pytest.mark.slow
def test_a_card_that_failed_by_losing_links_needs_them_back(lone):
    assert lone.during(lambda: lone.node.read(0, nvlinks_up=12)) == ["failed nvlink"]
    assert lone() == ["failed nvlink"]
    lone.node.repair(0)
    assert lone() == ["passed"]


@pytest.mark.slow
@pytest.mark.parametrize("readings", [{"nvlinks_up": 0}, {"nvlinks_up": 12}, {"pcie_width": 8}], ids=str)
def test_a_card_that_lacks_links_from_the_start_is_slow(qualify, readings):
    qualify.node.read(1, **readings)
    assert qualify() == ["passed", "slow speed"]
    assert "a GPU of the same model has" in qualify.gpus[1]["message"]


@pytest.mark.slow
def test_a_bridge_that_lost_links_lets_neither_end_pass_until_clear(qualify):
    def change():
        for slot in range(2):
            qualify.node.read(slot, nvlinks_up=12)

    for slot in range(2):
        qualify.node.read(slot, fabric_state=0)
    assert qualify.during(change) == ["cant_tell peer_link"] * 2
    qualify.node.run(0, JOB, 600)
    assert qualify() == ["cant_tell in_use", "cant_tell peer_link"]
    qualify.node.set(0, processes=[])
    assert qualify() == ["cant_tell peer_link"] * 2
    assert qualify.node.command("clear").returncode == 0
    assert qualify() == ["passed"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--gpus=0,2",)], ids=["both ends tested", "one end tested"])
def test_a_bridge_that_goes_bad_condemns_neither_end(make_qualify, flags):
    def change():
        for slot in range(2):
            qualify.node.read(slot, nvlink_errors=50_000)

    qualify = make_qualify(3)
    for slot in range(3):
        qualify.node.read(slot, fabric_state=0)
    assert qualify.during(change, *flags) == ["cant_tell peer_link"] * (2 - len(flags)) + ["passed"]
    assert "may be GPU 1" in qualify.gpus[0]["message"]


@pytest.mark.slow
@pytest.mark.parametrize(("error", "cause"), [(16, "peer_link"), (None, "nvlink")])
def test_links_that_fall_are_not_held_against_a_card_whose_neighbour_stops_answering(qualify, error, cause):
    def change():
        qualify.node.fail(1, nvml=error)
        qualify.node.read(0, nvlinks_up=0)

    qualify.node.read(0, fabric_state=0)
    assert qualify.during(change, "--gpus=0") == [f"{'cant_tell' if error else 'failed'} {cause}"]


@pytest.mark.slow
def test_a_counter_that_can_no_longer_be_read_is_no_good_news(qualify):
    assert qualify.during(lambda: qualify.node.read(1, sram_corrected=None)) == ["passed", "cant_tell unwatched"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "readings", "slot_lanes", "words"),
    [
        ({"speed": 0.18}, {"clock_events": 0x88, "sm_mhz": 356}, None, "The power brake held"),
        ({"speed": 0.18}, {}, None, "that its bus is rated for"),
        ({"link_speed": 1 / 16}, {"pcie_width": 1}, 16, "1 lane of the 16"),
        ({"link_speed": 1 / 16}, {"pcie_width": 1}, 1, ""),
        ({"speed": 0.2}, {"clock_events": 0x4, "sm_mhz": 400, "power_limit_mw": 200_000}, None, ""),
    ],
    ids=["power brake", "slow memory", "x1 in a x16 slot", "x1 in a x1 slot", "low power limit"],
)
def test_a_lone_card_is_held_to_its_ratings_at_its_first_run(lone, card, readings, slot_lanes, words):
    lone.node.set(0, **card, readings=readings)
    if slot_lanes:
        lone.node.plug_into(0, slot_lanes)
    assert (lone(), lone.status) == (["slow speed" if words else "passed"], 0)
    assert words in lone.gpus[0]["message"]
    lone.node.repair(0)
    assert lone() == ["passed"]


@pytest.mark.slow
def test_one_slow_pair_of_peers_shows(make_qualify):
    qualify = make_qualify(3)
    qualify.node.set(0, peer_speeds={"2": 0.5})
    assert qualify() == ["slow speed", "passed", "slow speed"]
    assert "50% from GPU 0 to GPU 2" in qualify.gpus[2]["message"]
    assert (
        qualify("--gpus=0,2") == ["cant_tell incomplete"] * 2
    )  # A pair that is alone has nothing to be compared with.
    qualify.node.set(0, peer_speeds={})
    assert qualify() == ["passed"] * 3


# What it refuses


@pytest.mark.slow
def test_it_refuses_a_gpu_whose_job_cannot_be_seen_or_has_not_opened_it(qualify, tmp_path):
    qualify.node.set(0, leaked_mib=600)
    (tmp_path / "1").write_text("77\n")
    assert qualify(f"--owners.job-mapping-dir={tmp_path}") == ["cant_tell in_use", "cant_tell allocated"]
    assert qualify.node.journal("cuda_init") == []


@pytest.mark.slow
def test_it_refuses_during_a_full_pause_and_names_that_mean_nothing(lone):
    assert lone.is_refused("no GPU here matches '7'", "--gpus=7")
    assert lone.is_refused("no MIG instance", "--gpus=MIG-1234")
    assert lone.is_refused("CUDA_VISIBLE_DEVICES", env={"CUDA_VISIBLE_DEVICES": ""})
    lone.node.command("pause", "--for=10m")
    assert lone.is_refused("paused")


@pytest.mark.slow
def test_another_schedulers_mask_narrows_it(qualify):
    assert qualify(env={"CUDA_VISIBLE_DEVICES": qualify.node.gpus[1]["uuid"]}) == ["passed"]
    assert qualify.contexts() == {(1, None)}


@pytest.mark.slow
def test_in_a_pod_it_needs_to_be_told_that_the_gpus_are_its_own(qualify):
    pod = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    assert qualify.is_refused("--reserved", env=pod) and "podResources.enabled" in qualify.summary
    qualify.node.process(301, "kubelet")  # as with the chart's hostPID
    qualify.node.run(1, JOB, 600)
    assert qualify("--reserved", env=pod) == ["passed", "cant_tell in_use"]


@pytest.mark.slow
def test_it_waits_for_the_daemons_probe_to_end(lone):
    lone.node.fail(0, cuLaunchKernel="hang")
    lone.node.start("--probe.timeout=5m")
    soon(lambda: lone.node.journal("hang"))
    process = lone.start("--for=1ms")
    becomes(lambda: len(family(process.pid)), 2)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(4)
    assert len(lone.contexts()) == len(lone.node.journal("context")) == 1
    lone.node.fail(0, cuLaunchKernel=None)
    assert lone.finish(process) == ["passed"]


@pytest.mark.slow
def test_under_a_kubelet_it_asks_who_has_the_gpus(lone):
    def field(number, text):
        return bytes([number << 3 | 2, len(text)]) + text

    devices = field(2, field(1, b"nvidia.com/gpu") + field(2, lone.node.gpus[0]["uuid"].encode()))
    pod, answer = field(1, field(1, b"train") + field(2, b"team") + field(3, devices)), [b""]
    methods = {"List": grpc.unary_unary_rpc_method_handler(lambda request, context: answer[0])}
    kubelet = grpc.server(concurrent.futures.ThreadPoolExecutor(1))
    kubelet.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("v1.PodResourcesLister", methods)])
    lone.node.process(301, "kubelet")
    assert lone.is_refused("--owners.pod-resources")
    with tempfile.TemporaryDirectory() as folder:  # short enough for a socket's path
        flag = f"--owners.pod-resources={folder}/kubelet.sock"
        assert lone.is_refused("it is not known who has the GPUs", flag)
        kubelet.add_insecure_port(f"unix:{folder}/kubelet.sock")
        kubelet.start()
        try:
            process = lone.under_way(flag)
            answer[0] = pod
            assert lone.gives_way(process, "given to pod team/train")
            lone.node.start(flag, "--probe.interval=0")  # from which the command learns of the socket
            assert lone() == ["cant_tell allocated"]
        finally:
            kubelet.stop(0).wait()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state", "jobs", "why"),
    [
        ("idle", [], "is not drained"),
        ("down", [], "is not drained"),
        ("mixed+drain", [], "still has jobs"),
        ("idle+drain+completing", [], "still has jobs"),
        ("idle+drain", [77], "still has job 77"),  # a suspended one
        ("", [], "Unable to contact"),
    ],
)
def test_it_refuses_a_slurm_node_that_is_not_drained_and_empty(lone, state, jobs, why):
    lone.on_slurm(state, jobs=jobs)
    assert lone.is_refused(why)


@pytest.mark.slow
def test_inside_a_job_it_takes_only_that_jobs_gpus(qualify):
    """Slurm's GPU 0 is /dev/nvidia0, which is the simulated node's GPU 1."""
    job = {"SLURM_JOB_ID": "77", "SLURMD_NODENAME": "n1", "SLURM_STEP_GPUS": "0", "CUDA_VISIBLE_DEVICES": "0"}
    qualify.node.process("self", "python", in_job(77))
    qualify.on_slurm("mixed", gres="gpu:2,shard:8", jobs=[77, 78])
    assert qualify.is_refused("shards or MPS", env=job)
    qualify.on_slurm("mixed", jobs=[77, 78])
    (qualify.slurm / "cgroup.conf").write_text("ConstrainDevices=no\n")
    assert qualify.is_refused("no GPU", env=job | {"SLURM_STEP_GPUS": ""})
    assert qualify.is_refused("ConstrainDevices", env=job)  # Another job may count the GPUs in another order.
    with (qualify.slurm / "hooks.conf").open("a") as settings:
        settings.write("numbering = device-files\n")
    assert (qualify(env=job), qualify.status) == (["passed"], 0)
    assert qualify("--gpus=0", env=job) == ["cant_tell not_ours"]
    assert qualify.contexts() == {(1, None)}


# When it stops


@pytest.mark.slow
@pytest.mark.parametrize("is_blind", [False, True], ids=["listed", "blind"])
def test_it_gives_way_to_a_job(qualify, is_blind):
    node = qualify.node
    node.fail(None, nvmlDeviceGetComputeRunningProcesses=3 if is_blind else None)
    process = qualify.under_way()
    node.run(1, JOB, 300)
    assert qualify.gives_way(process, "can't be seen appeared on GPU 1" if is_blind else f"pid {JOB}")


@pytest.mark.slow
def test_a_job_that_starts_during_cuinit_meets_no_context(lone):
    lone.node.fail(None, cuInit="hang")
    process = lone.start()
    soon(lambda: lone.node.journal("hang"))
    lone.node.run(0, JOB, 300)
    lone.node.fail(None, cuInit=None)
    assert lone.gives_way(process, f"pid {JOB}")
    assert lone.contexts() == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state", "jobs", "why"), [("idle", [], "back in service"), ("idle+drain", [78], "Slurm job 78")]
)
def test_it_gives_way_to_slurm(lone, state, jobs, why):
    lone.on_slurm("idle+drain")
    process = lone.under_way()
    lone.on_slurm(state, jobs=jobs)
    assert lone.gives_way(process, why)


@pytest.mark.slow
@pytest.mark.parametrize("command", [("probe", "--reserved"), ("pause", "--", "true")], ids=["probe", "pause"])
def test_it_gives_way_to_a_command(lone, command):
    daemon = lone.node.start("--probe.interval=1h")
    soon(lambda: daemon.value("gpu_probe_success"))
    process = lone.under_way()
    assert daemon.verdict(0) == "busy qualifying"
    assert (lone(), lone.gpus[0]["message"]) == (["cant_tell in_use"], "Another qualify is running on this GPU.")
    assert lone.node.command(*command).returncode == 0
    assert lone.gives_way(process, "gave way to")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGTSTP"])
def test_a_signal_ends_it_and_condemns_nothing(lone, name):
    process = lone.under_way()
    children = family(process.pid)
    process.send_signal(signal.Signals[name])
    assert lone.gives_way(process, name)
    becomes(lambda: list(filter(alive, children)), [])
    assert list(lone.node.state.glob("qualifying-*")) == []


@pytest.mark.slow
def test_it_leaves_nothing_behind_when_it_is_killed_and_never_loads_the_driver(lone):
    process = lone.under_way()
    children = family(process.pid)
    assert len(children) == 3 and lone.node.driver_users() == set(children) - {process.pid}
    process.kill()
    becomes(lambda: list(filter(alive, children)), [])
    process.wait()
    assert lone() == ["passed"]
    assert list(lone.node.state.glob("qualifying-*")) == []


@pytest.mark.slow
def test_a_gpu_that_hangs_is_not_passed_and_costs_the_others_nothing(qualify):
    qualify.node.fail(1, cuLaunchKernel="hang")
    assert qualify("--probe.timeout=10s") == ["passed", "cant_tell timeout"]
    assert any("a driver that did not answer" in note for note in qualify.document["notes"])


@pytest.mark.slow
def test_with_nvml_hung_it_can_see_no_job_and_so_tests_nothing(lone):
    lone.node.fail(None, nvml="hang")
    assert lone.is_refused("driver_hung", "--poll.timeout=4s")
    lone.node.fail(None, nvml=None)
    process = lone.under_way("--poll.timeout=4s")
    lone.node.fail(None, nvml="hang")
    assert lone.gives_way(process, "NVML no longer says")


@pytest.mark.slow
def test_a_terminal_shows_progress(lone):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        process = lone.start("--for=9m", stderr=terminal, env={"TERM": "xterm"})
        shown = b""
        while b"memory on 1" not in shown:
            assert select.select([screen], [], [], PATIENCE)[0], shown
            shown += screen.read(4096)
        process.terminate()
        assert lone.gives_way(process, "SIGTERM")
    assert b" of 9m" in shown
