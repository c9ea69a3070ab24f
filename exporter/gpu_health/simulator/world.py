"""Gives the simulated NVML and CUDA libraries the node's state, which is kept in a folder that all processes share."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import signal
import time
from typing import Any, NoReturn

FOLDER_VARIABLE = "SIMULATED_GPU_NODE"
MIB = 2**20
CONTEXT_MIB = 420
RESERVED_MIB = 480
# The fault "babble" prints this, to imitate a driver that writes garbage to the child's standard output.
_BABBLE = b'\xff\x00 junk\n[1]\n{"kind": "poll"}\n{"kind": "junk", "at": NaN}\n{"kind": "a line with no end'

Gpu = dict[str, Any]  # `node.new_gpu` lists the keys
Client = tuple[int, int, int | None]  # a process's PID, its memory in MiB, and its MIG instance


class World:
    """One process's view of the simulated node."""

    def __init__(self) -> None:
        self.folder = os.environ[FOLDER_VARIABLE]
        self._loaded: tuple[object, dict[str, Any]] = (None, {})

    @property
    def node(self) -> dict[str, Any]:
        """Returns the node's current state. The state file is read again whenever it has changed."""
        path = f"{self.folder}/node.json"
        status = os.stat(path)
        stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
        if stamp != self._loaded[0]:
            with open(path, "rb") as file:
                self._loaded = stamp, json.load(file)
        return self._loaded[1]

    def listed(self) -> list[Gpu]:
        """Returns the GPUs that NVML lists."""
        return [gpu for gpu in self.node["gpus"] if gpu["listed"]]

    def fault(self, slot: int | None, symbol: str, group: str) -> int:
        """Simulates the fault that is set for this call or for its whole library. Returns the error code, or 0."""
        call = symbol.partition("_")[0]
        announced = False
        while True:
            node = self.node
            faults = node["faults"] if slot is None else node["faults"] | node["gpus"][slot]["faults"]
            fault = faults.get(call, faults.get(group)) if faults else None
            if fault != "hang":
                break
            if not announced:
                self.note("hang", gpu=slot, call=call)
            announced = True
            time.sleep(0.05)
        if fault == "crash":
            signal.raise_signal(signal.SIGSEGV)
        if fault == "babble":
            os.write(1, _BABBLE)
            return 0
        if isinstance(fault, float):
            time.sleep(fault)
            return 0
        return int(fault or 0)

    def delay_exit(self) -> None:
        """Simulates the node's fault `exit`, which is the number of seconds that this process takes to exit.

        A real process that has started CUDA outlives its last message, while the driver frees what the process held.
        """
        if seconds := self.node["faults"].get("exit"):
            exit_at_once = os._exit

            def exit_slowly(status: int) -> NoReturn:
                time.sleep(seconds)
                exit_at_once(status)

            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            os._exit = exit_slowly

    def note(self, event: str, **details: object) -> None:
        """Adds an event to the journal. Tests read the journal to see how the exporter used the simulated driver."""
        if self.node["journal"]:
            line = json.dumps({"event": event, "pid": os.getpid(), "at": time.monotonic(), **details})
            with open(f"{self.folder}/journal", "a") as file:
                file.write(line + "\n")

    def clients(self, gpu: Gpu, instance: int | None = None) -> list[Client]:
        """Returns the processes that use a GPU or MIG instance: simulated jobs, and real processes with a context."""
        found: list[Client] = [tuple(each) for each in gpu["processes"]]
        folder = f"{self.folder}/contexts"
        for name in os.listdir(folder):
            slot, place, pid = name.split("_")
            if int(slot) == gpu["slot"] and (mib := _held_mib(f"{folder}/{name}")):
                found.append((int(pid), mib, int(place) if place else None))
        return [each for each in found if instance is None or each[2] == instance]

    def hold_context(self, gpu: Gpu, instance: int | None) -> int:
        """Creates a simulated context, and returns its file descriptor.

        A context is a locked file, so it ends when its process ends.
        """
        draft = f"{self.folder}/context-{os.getpid()}"
        descriptor = os.open(draft, os.O_RDWR | os.O_CREAT)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.rename(
            draft,
            f"{self.folder}/contexts/{gpu['slot']}_{'' if instance is None else instance}_{os.getpid()}",
        )
        return descriptor

    def memory(self, gpu: Gpu, instance: int | None) -> tuple[int, int, int]:
        """Returns the total, reserved and used memory, in bytes."""
        used = sum(mib for _, mib, _ in self.clients(gpu, instance))
        if instance is None:
            return gpu["memory_mib"] * MIB, RESERVED_MIB * MIB, (used + gpu["leaked_mib"]) * MIB
        return gpu["memory_mib"] * MIB // 8, 0, (used + 13) * MIB


def _held_mib(path: str) -> int:
    """Returns how many MiB the context with this file uses. If the context has ended, deletes the file and returns 0.

    Each byte in the file stands for one MiB that the context has allocated.
    """
    with contextlib.suppress(FileNotFoundError), open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return CONTEXT_MIB + os.fstat(file.fileno()).st_size
        os.unlink(path)
    return 0


def instances(gpu: Gpu) -> range:
    return range(gpu["instances"] if gpu["mig"] else 0)


def uuid(gpu: Gpu, instance: int | None) -> str:
    return str(gpu["uuid"]) if instance is None else f"MIG-{gpu['uuid'][4:-2]}{instance + 1:02x}"
