"""Polls one GPU."""

from __future__ import annotations

import re
import time
from typing import TYPE_CHECKING

from gpu_health.children.nvml.calls import NvmlCaller, NvmlDevice, NvmlRefused, optional
from gpu_health.children.nvml.events import XidEventListener
from gpu_health.children.nvml.messages import QueryTurns, send, send_bug
from gpu_health.children.nvml.mig import MigReader
from gpu_health.children.nvml.schedule import DaemonRequests, Schedule
from gpu_health.children.nvml.slow_readings import SlowReadings
from gpu_health.children.nvml.usage import UsageReader

if TYPE_CHECKING:
    from gpu_health.children.nvml.protocol import Identity, Options, Poll

_POLLS_BEFORE_LATE_READINGS = 12  # the number of polls before the "late" readings are taken
_RETRY_UNSUPPORTED_EVERY = 120  # unsupported calls are tried again once in this many polls


class Poller:
    """Polls the GPU at one NVML index, and sends the results to the daemon."""

    def __init__(
        self, index: int, events: XidEventListener, turns: QueryTurns, options: Options, requests: DaemonRequests
    ) -> None:
        self.index = index
        self.caller = NvmlCaller(index)
        self.slow = SlowReadings(index, turns)
        self._turns = turns
        self._events = events
        self._options, self._requests = options, requests
        self._uses_slow_thread = not options.get("polls_slow_counters")
        self._suspect = self._uses_slow_thread and index in options["suspects"]
        self._stale_after = options["interval"] + options["timeout"]
        self._polls = 0
        self.is_due = False  # whether the next poll is a regular poll, and not only an extra one for the daemon
        self.needs_handle = True  # set whenever another GPU may have taken this index
        self._gpu = NvmlDevice(self.caller)
        self._mig = MigReader(self._gpu)
        self._identity: Identity | None = None
        self._layout: object = None
        self._reset_for_new_card()

    def _reset_for_new_card(self) -> None:
        """Forgets the state of the previous card at this index."""
        self._gpu.forget_unsupported()
        self._schedule = Schedule(self._gpu, self._options, self._requests)
        self._usage = UsageReader(self._gpu)
        self.slow.new_card()

    def poll(self) -> None:
        """Polls the GPU, and sends either the result or the error that prevented a result."""
        # A slow reading is stuck, so the GPU counts as hung. A result now would make its state flip back and forth.
        if self.slow.caller.is_overdue:
            return
        self._polls += 1
        try:
            self._poll_and_send(retry_unsupported=self._polls % _RETRY_UNSUPPORTED_EVERY == 0)
        except NvmlRefused as refusal:
            self._start_over()
            send({"kind": "refused", "index": self.index, "call": refusal.call, "code": refusal.code}, may_wait=True)
        except Exception as error:
            self._start_over()
            send_bug(self.index, error)
        self.caller.starting = False

    def _start_over(self) -> None:
        """Makes the next poll get a new handle and take all readings."""
        self.needs_handle = True
        self._schedule.read_all_next()

    def _poll_and_send(self, retry_unsupported: bool) -> None:
        began = time.monotonic()
        is_regular, self.is_due = self.is_due, False
        if retry_unsupported:
            self._ask_everything_again()
        with self._turns.take(self.caller):
            poll = self._read(began, is_regular)
            if bug := self.slow.bug:
                send_bug(self.index, bug)
            else:
                send(poll, may_wait=True)
        if is_regular:
            if self._uses_slow_thread and (bug or self._schedule.is_occasional_poll):
                self.slow.refresh(
                    self._gpu.handle, include_late=self._schedule.regular_polls >= _POLLS_BEFORE_LATE_READINGS
                )
            self._schedule.regular_polls += 1

    def _ask_everything_again(self) -> None:
        self._gpu.forget_unsupported()
        self._mig.forget_unsupported()
        self._schedule.telemetry.ask_everything_again()
        self._start_over()
        if self._identity:  # send the identity again, in case the daemon had to drop the first message
            send(self._identity)

    def _read(self, began: float, is_regular: bool) -> Poll:
        gpu = self._gpu
        if self.needs_handle or not is_regular:
            self.needs_handle = False
            gpu.handle = self.caller.call("nvmlDeviceGetHandleByIndex", self.index)
        identity = self._identify()
        optional(self._events.watch, gpu, identity["address"])
        # This GPU hung or crashed an earlier worker, perhaps in a slow call. The slow calls are therefore made first,
        # so that the daemon gets no result, which would look like a recovery, until those calls have returned.
        if self._suspect:
            self.slow.read_all_now(gpu.handle)
            self._suspect = False
        schedule = self._schedule
        schedule.read(began, is_regular)

        # The readings that decide whether a probe is safe are taken last, so that they are the most recent.
        mig, mig_pending = self._mig.modes()
        instances = self._mig.instances(identity["uuid"], schedule) if mig else []
        usage = self._usage.read(everything=schedule.took_occasional)

        layout = (mig, [instance["uuid"] for instance in instances])
        if self._layout not in (None, layout):
            self._ask_everything_again()
        self._layout = layout
        return {
            "kind": "poll",
            "index": self.index,
            "began": began,
            "took": time.monotonic() - began,
            "telemetry": schedule.telemetry.values | self.slow.values(self._stale_after),
            "scraped_at": schedule.scraped_at,
            "erring": schedule.telemetry.erring,
            "mig": mig,
            "mig_pending": mig_pending,
            "instances": instances,
            "usage": usage,
        }

    def _identify(self) -> Identity:
        """Returns the GPU's identity, and sends it to the daemon if it is new.

        A handle can start to refer to another card, so the UUID is checked at every poll.
        """
        gpu, known = self._gpu, self._identity
        uuid = gpu.text("nvmlDeviceGetUUID")
        if known and uuid and uuid == known["uuid"]:
            return known
        pci = self.caller.call("nvmlDeviceGetPciInfo_v3", gpu.handle)
        function = re.search(rb"\.([0-7])\0", bytes(pci))  # the PCI function number appears only in the bus ID text
        address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.{int(function[1]) if function else 0}"
        if known and (uuid, address) == (known["uuid"], known["address"]):
            return known
        identity: Identity = {
            "kind": "identity",
            "index": self.index,
            "address": address,
            "uuid": uuid,
            "name": optional(gpu.text, "nvmlDeviceGetName") or "",
            "serial": optional(gpu.text, "nvmlDeviceGetSerial") or "",
            "vbios": optional(gpu.text, "nvmlDeviceGetVbiosVersion") or "",
            "part_number": optional(gpu.text, "nvmlDeviceGetBoardPartNumber") or "",
            "minor": optional(gpu.ask, "nvmlDeviceGetMinorNumber"),
        }
        send(identity)
        self._identity = identity
        previous = self._schedule.telemetry
        self._reset_for_new_card()
        optional(previous.close)
        return identity
