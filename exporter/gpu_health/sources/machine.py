"""Finds what kind of machine this is, such as a virtual machine or a container. The answer never changes."""

import os
import re
import socket
from pathlib import Path

from gpu_health.common.files import read_text
from gpu_health.common.node_name import given_node_name
from gpu_health.model.facts import Machine, Pod

_CONTAINER_FILES = (".dockerenv", "run/.containerenv", ".singularity.d")
_CONTAINER_VARIABLES = ("container", "KUBERNETES_SERVICE_HOST", "APPTAINER_CONTAINER", "ENROOT_PID")
_OWN_IMAGE = "gpu-health-exporter"  # The Dockerfile sets $container to this value.
# A pod counts as privileged if it has both SYS_ADMIN and SYS_MODULE. SYS_ADMIN alone is not enough, because a pod that
# is not privileged can have it too.
_PRIVILEGED_CAPABILITIES = 1 << 21 | 1 << 16
_CONFIDENTIAL_GUEST_FILES = ("dev/sev-guest", "dev/tdx_guest")
# Arm CPUs have no hypervisor flag, so the firmware's vendor is checked too. Amazon is not in the list, because its
# bare-metal machines have the same vendor as its virtual machines.
_HYPERVISORS = re.compile(r"QEMU|VMware|Xen|OpenStack|KubeVirt|Cloud Hypervisor")


def read_machine(procfs: Path, sysfs: Path, root: Path = Path("/")) -> Machine:
    flags = re.search(r"^flags\s*:(.*)", read_text(procfs / "cpuinfo"), re.MULTILINE)
    cpu = set(flags[1].split()) if flags else set()
    confidential = "tdx_guest" in cpu or _has_any(root, _CONFIDENTIAL_GUEST_FILES)
    wsl = is_wsl(procfs, root)
    virtual = "hypervisor" in cpu or bool(_HYPERVISORS.match(read_text(sysfs / "class/dmi/id/sys_vendor")))
    container = _has_any(root, _CONTAINER_FILES) or any(map(os.environ.get, _CONTAINER_VARIABLES))
    return Machine(
        guest=(virtual or confidential) and not wsl,
        wsl=wsl,
        confidential=confidential,
        container=container,
        own_image=in_own_image(),
        pod=read_pod(procfs),
        # NVIDIA's runtime hook replaces the driver's folder in procfs with a few files, and so hides the MIG files.
        masks_mig=container
        and _has_any(procfs, ("driver/nvidia/params",))
        and not _has_any(procfs, ("driver/nvidia/capabilities/mig",)),
    )


def is_wsl(procfs: Path, root: Path = Path("/")) -> bool:
    return _has_any(root, ("dev/dxg",)) or "microsoft" in read_text(procfs / "sys/kernel/osrelease").lower()


def in_own_image() -> bool:
    return os.environ.get("container") == _OWN_IMAGE  # noqa: SIM112 (the convention is lower case)


def read_pod(procfs: Path) -> Pod | None:
    """Returns the exporter's own pod, or None outside that pod.

    The Helm chart sets the variables that are read here.
    """
    if not (in_own_image() and os.environ.get("KUBERNETES_SERVICE_HOST")):
        return None
    capabilities = re.search(r"^CapEff:\s*([0-9a-f]+)", read_text(procfs / "self/status"), re.MULTILINE)
    return Pod(
        os.environ.get("POD_NAME") or socket.gethostname(),
        os.environ.get("POD_NAMESPACE", ""),
        given_node_name(),
        privileged=bool(
            capabilities and int(capabilities[1], 16) & _PRIVILEGED_CAPABILITIES == _PRIVILEGED_CAPABILITIES
        ),
        # The GPU Operator's driver container mounts its root folder on the host at this path.
        has_driver_pod=" /run/nvidia/driver " in read_text(procfs / "1/mountinfo"),
        asks_for_every_gpu=os.environ.get("POD_GPUS") == "all",
    )


def _has_any(root: Path, names: tuple[str, ...]) -> bool:
    return any(os.path.exists(root / name) for name in names)
