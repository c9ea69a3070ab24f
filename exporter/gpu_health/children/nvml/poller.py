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

_LATE = 12  # polls before the late readings
_RETRY_UNSUPPORTED = 120  # polls


class Poller:
    def __init__(
        self, index: int, events: XidEventListener, turns: QueryTurns, options: Options, demand: DaemonRequests
    ) -> None:
        self.index = index
        self.caller = NvmlCaller(index)
        self.slow = SlowReadings(index, turns)
        self._turns = turns
        self._events = events
        self._options, self._demand = options, demand
        self._suspect = index in options["suspects"]
        self._stale_after = options["interval"] + options["timeout"]
        self._polls = 0
        self.is_due = False  # the next poll is the interval's, and not only a look that the daemon asked for
        self.needs_handle = True  # the index may have come to mean another GPU
        self._gpu = NvmlDevice(self.caller)
        self._mig = MigReader(self._gpu)
        self._identity: Identity | None = None
        self._layout: object = None
        self._start_card()

    def _start_card(self) -> None:
        self._gpu.forget_what_it_lacks()
        self._schedule = Schedule(self._gpu, self._options, self._demand)
        self._usage = UsageReader(self._gpu)
        self.slow.new_card()

    def poll(self) -> None:
        """Sends a poll, or why there is none."""
        if self.slow.caller.is_overdue:  # the GPU counts as hung, and an answer would make that flap
            return
        self._polls += 1
        try:
            self._poll_and_send(retry_unsupported=self._polls % _RETRY_UNSUPPORTED == 0)
        except NvmlRefused as refusal:
            self._start_over()
            send({"kind": "refused", "index": self.index, "call": refusal.call, "code": refusal.code}, may_wait=True)
        except Exception as error:
            self._start_over()
            send_bug(self.index, error)
        self.caller.starting = False

    def _start_over(self) -> None:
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
            if bug or self._schedule.is_a_sixth_poll:
                self.slow.refresh(self._gpu.handle, late_too=self._schedule.regular_polls >= _LATE)
            self._schedule.regular_polls += 1

    def _ask_everything_again(self) -> None:
        self._gpu.forget_what_it_lacks()
        self._mig.forget_what_it_lacks()
        self._schedule.telemetry.ask_everything_again()
        self._start_over()
        if self._identity:  # in case the daemon had to drop it
            send(self._identity)

    def _read(self, began: float, is_regular: bool) -> Poll:
        gpu = self._gpu
        if self.needs_handle or not is_regular:
            self.needs_handle = False
            gpu.handle = self.caller.call("nvmlDeviceGetHandleByIndex", self.index)
        identity = self._identify()
        optional(self._events.watch, gpu, identity["address"])
        if self._suspect:  # a slow call may have been the cause, and an answer before it would pass for recovery
            self.slow.read_all_now(gpu.handle)
            self._suspect = False
        schedule = self._schedule
        schedule.read(began, is_regular)

        # What a probe's safety rests on is read last, so that it is the freshest.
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
        """A handle may come to mean another card, so the UUID is checked at every poll."""
        gpu, known = self._gpu, self._identity
        uuid = gpu.text("nvmlDeviceGetUUID")
        if known and uuid and uuid == known["uuid"]:
            return known
        pci = self.caller.call("nvmlDeviceGetPciInfo_v3", gpu.handle)
        function = re.search(rb"\.([0-7])\0", bytes(pci))  # only the text has it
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
        self._start_card()
        optional(previous.close)
        return identity
