"""What both parts of the soak use to choose their next step, and to know when to stop."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
# A function that takes the steps and the seconds so far, and returns the share of the run that is done.
Progress = Callable[[int, float], float]


def shuffled_forever(items: Sequence[T], seed: str) -> Iterator[T]:
    """Yields the items in random order without end. Every item comes once before any item comes again."""
    shuffler = random.Random(seed)
    while True:
        yield from shuffler.sample(items, len(items))
