"""The name by which people know this machine."""

import os
import socket


def given_node_name() -> str:
    """A pod's host name is the pod's own, so the chart passes the node's. Empty where nobody has."""
    return os.environ.get("NODE_NAME", "")


def node_name() -> str:
    return given_node_name() or socket.gethostname()
