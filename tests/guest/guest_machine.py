"""A Debian 12 guest under qemu's software emulation. It has no network, so all goes through its agent's serial port."""

import itertools
import json
import socket
import subprocess
import time
from typing import NamedTuple

import pytest

from programs import need

PATIENCE = 300  # seconds; only a failing test waits this long
GPU_SLOTS = ("10", "11")


class Result(NamedTuple):
    status: int
    stdout: str
    stderr: str


def until(read, what):
    """The first true result of `read`."""
    deadline = time.monotonic() + PATIENCE
    while not (result := read()):
        if time.monotonic() > deadline:
            pytest.fail(f"Still waiting for {what}.")
        time.sleep(0.5)
    return result


def becomes(read, expected):
    deadline = time.monotonic() + PATIENCE
    while (seen := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.5)
    assert seen == expected, f"It stays at {seen}."


class Guest:
    def __init__(self, kernel, disk):
        self._kernel, self._disk = kernel, disk
        self._console = disk.with_name("console")
        self._numbers = itertools.count(1)
        self._qemu = self._port = None
        self._unread = b""

    def boot(self):
        self._port, theirs = socket.socketpair()
        self._port.settimeout(PATIENCE)
        self._unread = b""
        command = [
            # The kernel ends qemu with the tests, however they end.
            *(need("setpriv"), "--pdeathsig=KILL", need("qemu-system-x86_64")),
            *("-accel", "tcg", "-smp", "1", "-m", "2048", "-nodefaults", "-nic", "none", "-display", "none"),
            *("-no-reboot", "-kernel", self._kernel),
            *("-append", "root=/dev/nvme0n1 rw console=ttyS0 quiet panic=-1 mitigations=off nvme_core.io_timeout=300"),
            # NVMe is the only kind of disk that this kernel can use without an initrd.
            *("-drive", f"file={self._disk},format=raw,if=none,id=disk,cache=unsafe"),
            *("-device", "nvme,drive=disk,serial=root"),
            *(word for slot in GPU_SLOTS for word in ("-device", f"pci-testdev,addr={slot}")),
            *("-chardev", f"socket,id=agent,fd={theirs.fileno()}", "-serial", "stdio", "-serial", "chardev:agent"),
        ]
        with theirs, self._console.open("ab") as console:
            self._qemu = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=console, stderr=console, pass_fds=[theirs.fileno()]
            )
        try:
            self._answer_to(0)
            self.attempt("systemctl is-system-running --wait")
        except BaseException:
            print(self.console())
            self.switch_off()
            raise

    def reboot(self):
        self._send("shell", "systemctl reboot")
        self.wait_for_reboot()

    def wait_for_reboot(self):
        """Waits until the guest has shut down. Then qemu starts afresh, since its NVMe disk may not survive a reset."""
        self._qemu.wait(PATIENCE)
        self.switch_off()
        self.boot()

    def switch_off(self):
        self._qemu.kill()
        self._qemu.wait()
        self._port.close()

    def attempt(self, command):
        """Runs a shell's command line as root."""
        return Result(*self._answer_to(self._send("shell", command)))

    def run(self, command):
        """The output of a command line that must succeed."""
        result = self.attempt(command)
        assert result.status == 0, f"{command}\n{result.stdout[-4000:]}{result.stderr[-4000:]}"
        return result.stdout.strip()

    def succeeds(self, command):
        return self.attempt(command).status == 0

    def write(self, path, text):
        self.run(f"cat >{path} <<'END OF FILE'\n{text}\nEND OF FILE")

    def get(self, port, path):
        """A page from the guest's loopback address, or None if nothing serves it."""
        return self._answer_to(self._send("get", port, path))

    def console(self):
        return self._console.read_text(errors="replace")[-10000:]

    def _send(self, action, *arguments):
        number = next(self._numbers)
        self._port.sendall(json.dumps([number, action, arguments]).encode() + b"\n")
        return number

    def _answer_to(self, wanted):
        """It passes over the late answers to requests that timed out."""
        while True:
            while b"\n" not in self._unread:
                if not (data := self._port.recv(65536)):
                    raise ConnectionError("qemu has ended.")
                self._unread += data
            line, _, self._unread = self._unread.partition(b"\n")
            number, answer = json.loads(line)
            if number == wanted:
                return answer
