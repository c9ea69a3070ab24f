"""Finds the PCI address of an index that NVML refuses to describe."""

from collections.abc import Collection, Mapping


def bus_order(address: str) -> tuple[int, str]:
    return len(address), address  # a longer domain is a larger one


def match_indices(
    count: int, named: Mapping[int, str], addresses: Collection[str], remembered: Mapping[int, str]
) -> dict[int, str]:
    """Addresses for the indices below `count` that are not in `named`. NVML numbers GPUs in bus order."""
    matched: dict[int, str] = {}
    spare = sorted(set(addresses) - set(named.values()), key=bus_order)
    start, low = 0, ""
    for end in [*sorted(named), count]:  # each run of unnamed indices lies between two named ones
        high = named.get(end)
        run = range(start, end)
        between = [
            each
            for each in spare
            if bus_order(low) < bus_order(each) and (high is None or bus_order(each) < bus_order(high))
        ]
        if len(between) > len(run) and all(remembered.get(index) in between for index in run):
            between = [remembered[index] for index in run]
        for index, address in zip(run, between, strict=False):
            if address in spare:
                matched[index] = address
                spare.remove(address)
        start, low = end + 1, high or low
    unmatched = [index for index in range(count) if index not in named and index not in matched]
    return matched | dict(zip(unmatched, spare, strict=False))
