"""Slurm with the packaged hooks. Its cgroups give each job only its own GPU."""

import json
import shlex

import pytest
from deploying import NAME
from guest_machine import becomes, until
from guest_node import ADDRESSES

pytestmark = pytest.mark.heavy

STATE = f"/var/lib/{NAME}"
RIGHT_RESULT = str(1 * 2654435761 + 2)  # what the kernel in driver/user/cuda.c makes of gpu-job's input


class Slurm:
    def __init__(self, guest):
        self._guest = guest

    def standing(self):
        """The node's state and reason."""
        return self._guest.attempt("sinfo --noheader --format='%T %E'").stdout.strip()

    def submit(self, script, gpus=1):
        """As a user who is not root. Returns the job's id."""
        sbatch = f"sbatch --parsable --gres=gpu:{gpus} --wrap={shlex.quote(script)}"
        return self._guest.run(f"cd /home/user; runuser -u user -- {sbatch}")

    def jobs(self):
        return self._guest.run("squeue --noheader --format=%i").split()

    def output(self, job):
        """Once the job has ended."""
        until(lambda: job not in self.jobs(), f"the end of job {job}")
        return self._guest.run(f"cat /home/user/slurm-{job}.out")

    def set_hooks(self, *lines):
        # The guest has only just booted, and is slow.
        self._guest.write(f"/etc/{NAME}/slurm-hooks.conf", "\n".join(["boot-grace = 0", "prolog-timeout = 90", *lines]))

    def turn_repair_on(self):
        """The stand-in for CUDA can't run `qualify`, so the required test is a site's own."""
        self.set_hooks("repair = reset, reboot", "require-pass = /usr/local/bin/gpu-job")

    def incident_events(self):
        return json.loads(self._guest.run(f"cat {STATE}/slurm-incidents.json"))["events"]

    def steps(self):
        return [event["kind"] for event in self.incident_events()]


@pytest.fixture(scope="module")
def site(guest):
    guest.run("useradd --create-home user")
    guest.run("systemctl add-wants --no-reload multi-user.target munge slurmctld slurmd")  # for the reboot


@pytest.fixture
def slurm(guest, site, service):
    slurm = Slurm(guest)
    slurm.set_hooks()
    guest.run("rm -f /home/user/*; systemctl start munge; systemctl start slurmctld slurmd")
    becomes(slurm.standing, "idle none")
    yield slurm
    guest.run("scancel --partition=all")
    becomes(slurm.jobs, [])
    guest.run("systemctl stop slurmd slurmctld; rm -rf /var/lib/slurm/slurmctld/*")


def jobs_by_gpu(service):
    return [[each.get("slurm_job") for each in gpu["processes"]] for gpu in service.status()["gpus"]]


def test_a_job_is_its_gpus_owner_and_doctor_in_another_sees_only_its_own(guest, service, slurm):
    probed_at_start = service.gpu(0)["probe"]["last_success"]
    first = slurm.submit("gpu-job done")
    becomes(lambda: jobs_by_gpu(service), [[first], []])
    assert service.gpu(0)["probe"]["last_success"] > probed_at_start  # by the Prolog
    (series,) = service.series("gpu_owner_processes")
    assert f'slurm_job="{first}"' in series and ADDRESSES[0] in series

    second = slurm.submit(f"true </dev/nvidia0; {NAME} doctor --format json >doctor.json; echo doctor gave $?")
    denial, status = slurm.output(second).splitlines()
    assert "/dev/nvidia0: Operation not permitted" in denial
    assert status == "doctor gave 0"
    doctor = json.loads(guest.run("cat /home/user/doctor.json"))
    assert [(each["cuda"], each["uuid"], each["result"]) for each in doctor["devices"]] == [
        (0, service.gpu(1)["uuid"], "works")
    ]
    assert [(gpu["pci_bus_id"], gpu["state"]) for gpu in doctor["gpus"]] == [(ADDRESSES[1], "ready")]

    guest.run("touch /home/user/done")
    assert slurm.output(first) == RIGHT_RESULT
    becomes(slurm.standing, "idle none")
    assert service.status()["sources"]["slurm_hooks"]["up"]


def test_a_fault_under_a_job_drains_the_node_until_it_is_repaired(guest, driver, service, slurm):
    job = slurm.submit("gpu-job done")
    becomes(lambda: jobs_by_gpu(service), [[job], []])
    driver.raise_xid(95, gpu=0, pid=service.gpu(0)["processes"][0]["pid"])
    becomes(service.verdicts, ["unavailable xid_fault", "ready"])
    guest.run("touch /home/user/done")
    becomes(slurm.standing, "drained gpu-health: GPU 0: xid_fault (auto)")
    becomes(lambda: service.history(f"job={job}")["finding"], "hardware")

    guest.run(f"{NAME} clear --gpus 0")
    becomes(slurm.standing, "idle none")


def test_a_gpu_is_reset_under_the_daemon_but_not_while_a_process_outside_slurm_has_cuda_open(
    guest, driver, service, slurm
):
    refused = guest.attempt(f"nvidia-smi -i {ADDRESSES[1]} -r")  # The daemon has the GPU open.
    assert refused.status and "In use by another client" in refused.stdout
    daemon = service.property("MainPID")
    slurm.turn_repair_on()
    # This process has no context, so NVML does not list it.
    outsider = guest.run("exec 3</dev/nvidia-uvm; setpriv --reuid=user sleep infinity & echo $!")
    driver.raise_xid(95, gpu=1)
    note = f"a reset of GPU 1 must wait, because pid {outsider} has CUDA open"
    becomes(slurm.standing, f"drained gpu-health: GPU 1: xid_fault; not resumed: {note} (auto)")
    assert (slurm.steps(), driver.resets()) == ([], [0, 0])

    guest.run(f"kill {outsider}")
    becomes(slurm.steps, ["reset_started", "reset_done", "test_started", "test_passed", "returned_after_repair"])
    becomes(slurm.standing, "idle none")
    assert driver.resets() == [0, 1]
    assert guest.run(f"cat {STATE}/slurm-trial.log") == RIGHT_RESULT
    assert (service.verdicts(), service.property("MainPID")) == (["ready", "ready"], daemon)


def test_a_lost_gpu_gets_a_real_reboot_once_the_job_has_ended_and_the_node_returns_by_itself(
    guest, driver, service, slurm
):
    slurm.turn_repair_on()
    boot_id = "cat /proc/sys/kernel/random/boot_id"
    first_boot, job = guest.run(boot_id), slurm.submit("gpu-job done")
    becomes(lambda: jobs_by_gpu(service), [[job], []])
    driver.raise_xid(79, gpu=1)
    note = "a reboot follows once the jobs have ended"
    becomes(slurm.standing, f"draining gpu-health: GPU 1: gpu_lost; not resumed: {note} (auto)")
    assert (slurm.steps(), slurm.jobs()) == ([], [job])

    guest.run("touch /home/user/done")
    guest.wait_for_reboot()  # From here until the node is back in service, the test only reads.
    becomes(slurm.standing, "idle none")
    second_boot = guest.run(boot_id)
    until(lambda: "returned_after_repair" in slurm.steps(), "the end of the incident")
    assert [(event["kind"], event["boot_id"]) for event in slurm.incident_events()] == [
        ("reboot_started", first_boot),
        *((kind, second_boot) for kind in ("reboot_done", "test_started", "test_passed", "returned_after_repair")),
    ]
    assert guest.run(f"cat {STATE}/slurm-trial.log") == RIGHT_RESULT
    assert slurm.output(job) == RIGHT_RESULT
    assert slurm.output(slurm.submit("gpu-job", gpus=2)) == RIGHT_RESULT
