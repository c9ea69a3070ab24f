"""Remembers a hung GPU or driver until it answers again, even across a daemon restart or a failed pause."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from gpu_health.model.facts import NODE, Driver, Trouble
from gpu_health.model.policy import Policy
from gpu_health.verdict import driver


class HangTracker:
    """The hangs that are confirmed and have not ended."""

    def __init__(self, saved: Mapping[str, Trouble], policy: Policy) -> None:
        self._hangs = dict(saved)  # by PCI address, or NODE
        self._policy = policy

    def of_gpu(self, address: str, reported: Trouble | None, now: float) -> Trouble | None:
        """Returns the trouble that the verdict should use: what the current worker reports, or a remembered hang."""
        earlier = self._hangs.get(address)
        if not reported:
            return earlier and replace(earlier, is_remembered=True)
        # This report says only that old workers can't be killed. The remembered hang is preferred, because it also says
        # which call hung.
        if reported.pids:
            return earlier or reported
        if reported.kind != "hung":
            self._hangs.pop(address, None)
        # A new worker's first call normally has a longer timeout. If the previous worker hung here, the hang is
        # reported without waiting for that timeout.
        elif earlier and reported.starting:
            return earlier
        elif driver.established(reported, self._policy, now):
            self._hangs[address] = earlier or reported
        return reported

    def of_driver(self, reported: Driver, now: float) -> Trouble | None:
        """Returns the trouble of the driver as a whole, as `of_gpu` does for one GPU."""
        # A driver that answers with an error is not hung.
        if reported.trouble and reported.trouble.kind == "error":
            self.forget()
        elif reported.count is not None and not reported.trouble:
            self.answered(NODE)
        return self.of_gpu(NODE, reported.trouble, now)

    def any(self) -> bool:
        return bool(self._hangs)

    def answered(self, address: str) -> None:
        self._hangs.pop(address, None)

    def driver_loaded(self, at: float) -> None:
        """Forgets the hangs that began before the driver was loaded."""
        self._hangs = {address: hang for address, hang in self._hangs.items() if hang.since > at}

    def forget(self) -> None:
        self._hangs.clear()

    def saved(self) -> dict[str, Trouble]:
        return dict(self._hangs)
