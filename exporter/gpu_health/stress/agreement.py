"""Which multiprocessors disagree, given checksums that should all be the same."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from gpu_health.model.measurements import OddMultiprocessor, Unit


class Agreement:
    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._checksums: defaultdict[int, set[int]] = defaultdict(set)
        self._seen: set[int] = set()

    def add(self, records: Iterable[tuple[int, int]]) -> None:
        """Each is a multiprocessor and a checksum."""
        for multiprocessor, checksum in records:
            self._checksums[multiprocessor].add(checksum)
            self._seen.add(checksum)

    def odd(self) -> list[OddMultiprocessor]:
        if len(self._seen) < 2:
            return []
        # Each multiprocessor has one vote, however many blocks it was given. In a tie nobody is known to be right.
        votes = Counter(checksum for checksums in self._checksums.values() for checksum in checksums)
        (common, most), (_, next_most) = votes.most_common(2)
        right = {common} if most > next_most else set()
        return [
            OddMultiprocessor(number, self._unit, unsteady=len(checksums) > 1)
            for number, checksums in sorted(self._checksums.items())
            if checksums != right
        ]
