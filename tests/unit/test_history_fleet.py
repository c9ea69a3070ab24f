"""One answer from the answers of many nodes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_health.history import fleet
from gpu_health.history.query import Query
from node_answers import ANSWERS, answer


def joined(*kinds):
    return fleet.joined(Query("7"), [(f"n{place}", answer(kind, 100 - place)) for place, kind in enumerate(kinds)])


@pytest.mark.parametrize(
    ("kinds", "finding", "node", "words"),
    [
        ("xid43 xid79 xid79 fine", "hardware", "n2", "Xid 79 (GPU no longer reachable over PCIe) on GPU 3 of n2"),
        ("xid79 old_ecc", "hardware", "n0", "Xid 79"),
        ("xid79 silent", "hardware", "n0", "n1 did not answer (Connection refused)."),
        ("links xid43", "unclear", "n0", "nvlink_down"),
        ("xid43 fine", "own_code", "n0", "Job 7's own code"),
        ("xid43 silent", "unclear", "n0", "so can the loss of a node"),
        ("xid43 rebooted", "unclear", "n0", "On n1, the node was rebooted."),
        ("fine silent fine", "unknown", None, "No fault was recorded on 2 other nodes."),
        ("fine fine", "nothing", None, "watching all the time"),
    ],
)
def test_the_first_finding_wins_and_its_earliest_event_is_the_cause(kinds, finding, node, words):
    document = joined(*kinds.split())
    assert (document["finding"], document["evidence"] and document["evidence"]["node"]) == (finding, node)
    assert words in document["answer"]


@given(st.lists(st.sampled_from(sorted(ANSWERS)), min_size=1, max_size=6))
def test_a_node_that_cannot_tell_is_always_named_and_rules_out_a_confident_all_clear(kinds):
    document = joined(*kinds)
    unknown = [each["node"] for each in document["nodes"] if each["finding"] == "unknown"]
    assert all(node in document["answer"] for node in unknown)
    assert not (unknown and document["finding"] in ("nothing", "own_code"))
    assert joined(*reversed(kinds))["finding"] == document["finding"]
