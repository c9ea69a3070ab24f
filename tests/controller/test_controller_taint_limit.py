"""The limit on tainted nodes, which replicas share through claims in one ConfigMap."""

import asyncio

import pytest

from gpu_health.kubernetes.objects import Node
from gpu_health.kubernetes.reconciler import claim_taint
from gpu_health.kubernetes.record import Record, TaintRecord


class Cluster:
    """The three requests that a claim makes, answered from memory."""

    def __init__(self, nodes=10):
        self.nodes = {f"n{number}": Node(f"n{number}", f"uid{number}", 1) for number in range(nodes)}
        self.claimed = {}

    async def claims(self):
        return dict(self.claimed), "version"

    async def node(self, name):
        return self.nodes.get(name)

    async def change_claims(self, changes, version):
        self.claimed = {name: at for name, at in (self.claimed | changes).items() if at is not None}

    def may_taint(self, name, limit, known_to_be_tainted=()):
        return asyncio.run(claim_taint(self, self.nodes[name], known_to_be_tainted, limit))

    def write(self, name, record):
        self.nodes[name] = self.nodes[name]._replace(version=self.nodes[name].version + 1, record=record)


@pytest.mark.parametrize("limit", [1, 2, 5])
def test_replicas_that_have_seen_no_taint_yet_are_granted_exactly_the_limit(limit):
    cluster = Cluster()
    assert [name for name in cluster.nodes if cluster.may_taint(name, limit)] == [f"n{n}" for n in range(limit)]


def test_taints_and_claims_count_together_and_each_node_counts_once():
    cluster = Cluster()
    assert cluster.may_taint("n0", 3)
    assert cluster.may_taint("n2", 3, known_to_be_tainted={"n0", "n1"})
    assert not cluster.may_taint("n3", 3, known_to_be_tainted={"n0", "n1"})


def test_a_node_may_repeat_its_own_claim_at_the_limit():
    cluster = Cluster()
    assert [cluster.may_taint("n0", 1), cluster.may_taint("n0", 1)] == [True, True]


def test_a_claim_stands_until_its_node_has_changed_and_has_no_taint():
    cluster = Cluster()
    assert cluster.may_taint("n0", 1)
    cluster.write("n0", Record("owner", taint=TaintRecord("key", ())))
    assert not cluster.may_taint("n1", 1)
    cluster.write("n0", Record("owner"))
    assert cluster.may_taint("n1", 1)
    assert list(cluster.claimed) == ["n1"]
