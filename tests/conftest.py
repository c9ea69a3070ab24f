import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("rig")

from rig import Node  # noqa: E402

# Seeded, and with no deadlines: a run must not depend on luck or on the machine's speed.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def make_node(tmp_path):
    """make_node(gpus=8), for a node of another size."""
    nodes = []

    def make(gpus=2):
        nodes.append(Node(tmp_path / f"node{len(nodes)}", gpus))
        return nodes[-1]

    yield make
    for each in nodes:
        each.close()


@pytest.fixture
def node(make_node):
    return make_node()
