"""A hang stands until the driver answers, also when the daemon is restarted or a pause fails."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from gpu_health.model.facts import NODE, Driver, Trouble
from gpu_health.model.policy import Policy
from gpu_health.verdict import driver


class HangTracker:
    def __init__(self, saved: Mapping[str, Trouble], policy: Policy) -> None:
        self._hangs = dict(saved)  # by PCI address, or NODE
        self._policy = policy

    def of_gpu(self, address: str, reported: Trouble | None, now: float) -> Trouble | None:
        """The trouble to judge by, given the one that the running worker has reported."""
        earlier = self._hangs.get(address)
        if not reported:
            return earlier and replace(earlier, is_remembered=True)
        if reported.pids:  # stuck workers confirm an earlier hang, but don't say by themselves what hangs
            return earlier or reported
        if reported.kind != "hung":
            self._hangs.pop(address, None)
        elif earlier and reported.starting:  # a first call gets no extra time where the last one hung
            return earlier
        elif driver.established(reported, self._policy, now):
            self._hangs[address] = earlier or reported
        return reported

    def of_driver(self, reported: Driver, now: float) -> Trouble | None:
        if reported.trouble and reported.trouble.kind == "error":  # the driver answers, if only with an error
            self.forget()
        elif reported.count is not None and not reported.trouble:
            self.answered(NODE)
        return self.of_gpu(NODE, reported.trouble, now)

    def any(self) -> bool:
        return bool(self._hangs)

    def answered(self, address: str) -> None:
        self._hangs.pop(address, None)

    def driver_loaded(self, at: float) -> None:
        self._hangs = {address: hang for address, hang in self._hangs.items() if hang.since > at}

    def forget(self) -> None:
        self._hangs.clear()

    def saved(self) -> dict[str, Trouble]:
        return dict(self._hangs)
