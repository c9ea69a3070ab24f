"""Finds the name by which people know this machine."""

import os
import socket


def given_node_name() -> str:
    """Returns $NODE_NAME, or an empty string. The Helm chart sets it, because a pod's host name is not the node's."""
    return os.environ.get("NODE_NAME", "")


def node_name() -> str:
    return given_node_name() or socket.gethostname()
