"""The names of the node's pods, from the links that the kubelet keeps in /var/log/containers.

A process's cgroup gives only its pod's uid, and the pod-resources API only names. A link's target has both, and is
there to read even where the log that it leads to is not.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from gpu_health.model.facts import Owner
from gpu_health.sources.allocations import Allocations

# /var/log/pods/NAMESPACE_NAME_UID/CONTAINER/0.log
_TARGET = re.compile(r"/([a-z0-9-]{1,63})_([a-z0-9.-]{1,253})_([0-9a-f-]{32,36})/[^/]+/[^/]+$")


def read_pods(folder: Path) -> Allocations:
    """By uid, and by `namespace/name`. A name that was used again, as a StatefulSet's is, means the newest pod."""
    found = []
    for link in folder.iterdir():
        with contextlib.suppress(OSError):  # it is no link, or has just gone
            if target := _TARGET.search(os.readlink(link)):
                namespace, name, uid = target.groups()
                found.append((link.lstat().st_mtime, Owner(pod_uid=uid, pod_namespace=namespace, pod_name=name)))
    found.sort(key=lambda dated: dated[0])
    return {key: (pod,) for _, pod in found for key in (pod.pod_uid, f"{pod.pod_namespace}/{pod.pod_name}")}
