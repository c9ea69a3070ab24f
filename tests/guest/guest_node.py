"""The guest as a node with two GPUs: what its driver can be made to do, and what its exporter says."""

import json

from deploying import NAME
from guest_machine import GPU_SLOTS, becomes, until

PORT = 9723
ADDRESSES = [f"0000:00:{slot}.0" for slot in GPU_SLOTS]
PARAMETERS = "/sys/module/nvidia/parameters"
UNLOAD = "modprobe -r -a nvidia-uvm nvidia"


def reasons(holder):
    """Of a GPU, or of the node itself."""
    return {each["reason"] for each in holder["conditions"]}


def verdict(gpu):
    """Its state, then its reasons in alphabetical order."""
    return " ".join([gpu["state"], *sorted(reasons(gpu))])


class Driver:
    def __init__(self, guest):
        self._guest = guest

    def hang(self, calls, gpu=0):
        """`calls` is "starts", "queries" or "contexts". Only the last two belong to a GPU."""
        self._guest.run(f"echo {1 << gpu} >{PARAMETERS}/hung_{calls}")

    def free(self, calls="*"):
        self._guest.run(f"for file in {PARAMETERS}/hung_{calls}; do [ ! -e $file ] || echo 0 >$file; done")

    def stuck(self):
        """The processes that have a thread in the hung call, as the kernel tells it."""
        files = self._guest.attempt("grep -ls stay_in_driver /proc/[0-9]*/task/*/wchan").stdout.split()
        return {int(file.split("/")[2]) for file in files}

    def resets(self):
        """How often each GPU was reset since the driver was loaded."""
        return [int(count) for count in self._guest.run(f"cat {PARAMETERS}/resets").split(",")]

    def say(self, line):
        self._guest.write(f"{PARAMETERS}/say", line)

    def raise_xid(self, xid, gpu, pid=4242):
        """Returns the kernel's line."""
        line = xid_line(xid, gpu, pid)
        self.say(line)
        return line


def xid_line(xid, gpu, pid=4242):
    return f"NVRM: Xid (PCI:{ADDRESSES[gpu].removesuffix('.0')}): {xid}, pid={pid}, name=trainer, Ch 00000008"


class Exporter:
    """The daemon, whoever started it."""

    def __init__(self, guest):
        self._guest = guest
        self.seen = []  # each status that was read, for showing what was never said

    def look(self):
        """Its status, or None while it doesn't answer."""
        if page := self._guest.get(PORT, "/status.json"):
            self.seen.append(json.loads(page))
            return self.seen[-1]
        return None

    def status(self):
        return until(self.look, "the exporter to answer")

    def gpu(self, place):
        return self.status()["gpus"][place]

    def verdicts(self):
        return [verdict(gpu) for gpu in self.status()["gpus"]]

    def condition(self, reason):
        """Waits for it, on the node or on any GPU."""

        def find():
            status = self.status()
            conditions = (each for holder in (status, *status["gpus"]) for each in holder["conditions"])
            return next((each for each in conditions if each["reason"] == reason), None)

        return until(find, reason)

    def wait_until_healthy(self):
        """Both GPUs are ready and have passed a probe, and the node has no condition."""

        def summary():
            status = self.status()
            return reasons(status), [(verdict(gpu), (gpu["probe"] or {}).get("success")) for gpu in status["gpus"]]

        becomes(summary, (set(), [("ready", True)] * len(ADDRESSES)))

    def series(self, name):
        """That metric's lines; none while the exporter doesn't answer."""
        return [line for line in (self._guest.get(PORT, "/metrics") or "").splitlines() if line.startswith(name + "{")]

    def history(self, query=""):
        return json.loads(until(lambda: self._guest.get(PORT, f"/history.json?{query}"), "the history"))

    def events(self, kind):
        return [each for each in self.history()["events"] if each["kind"] == kind]

    def after_snapshots(self, count=2):
        """Lets it judge that many times more: for showing that something stays as it is."""
        times = set()
        until(lambda: times.add(self.status()["time"]) or len(times) > count, "more snapshots")


class Service(Exporter):
    """The packaged daemon, under its unit."""

    def property(self, name):
        return self._guest.run(f"systemctl show --value --property={name} {NAME}")

    def restart(self):
        self._guest.run(f"systemctl restart {NAME}")

    def journal(self):
        """What the daemon has logged since it last started."""
        self._guest.run("journalctl --sync")
        return self._guest.run(f"journalctl --output=cat _SYSTEMD_INVOCATION_ID={self.property('InvocationID')}")

    def start_afresh(self):
        """With no state and a driver that was just loaded, so that no test depends on the one before it."""
        self._guest.run(f"systemctl stop {NAME} {NAME}-devices.service; rm -rf /var/lib/{NAME}")
        until(lambda: self._guest.succeeds(UNLOAD), "the driver to be unused")
        self._guest.run(f"rm -f /dev/nvidia*; modprobe nvidia; systemctl start {NAME}")
        self.wait_until_healthy()
