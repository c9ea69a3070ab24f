"""Asks the kubelet's pod-resources API which pod has which GPU.

gRPC is large, so import this module only if the API is used.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from gpu_health.common.text import printable
from gpu_health.model.facts import Owner, Pod
from gpu_health.sources.allocations import Allocations

_METHOD = "/v1.PodResourcesLister/List"
_TIMEOUT = 10
_SHARE = re.compile(r"(::|/vgpu)\d+$")  # the suffix on the ID of a GPU that several pods share
_DRA_DRIVER = "gpu.nvidia.com"
# The DRA driver names a MIG instance gpu-MINOR-mig-PROFILE-ID-START, where START is the first memory slice. Before
# release 25.12 of that driver, the name is gpu-MINOR-mig-ID-START-SIZE.
_DRA_INSTANCE = re.compile(r"(gpu-\d+-mig)-(?:\d+-(\d+)-\d+|.+-\d+-(\d+))")
_DCGM_PODS = "nvidia-dcgm"
_LARGEST_ANSWER = 16 * 2**20

# The part of the kubelet's api.proto that the exporter reads. Each message has a list of fields, and each field is
# (name, number, whether it is repeated, message type or None for a string).
_SCHEMA: dict[str, list[tuple[str, int, bool, str | None]]] = {
    "Response": [("pods", 1, True, "Pod")],
    "Pod": [("name", 1, False, None), ("namespace", 2, False, None), ("containers", 3, True, "Container")],
    "Container": [("name", 1, False, None), ("devices", 2, True, "Devices"), ("claims", 5, True, "Claim")],
    "Devices": [("resource_name", 1, False, None), ("device_ids", 2, True, None)],
    "Claim": [("resources", 4, True, "ClaimResource")],
    "ClaimResource": [("driver_name", 2, False, None), ("device_name", 4, False, None)],
}


def _response_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="pod_resources.proto", package="v1", syntax="proto3")
    kinds = descriptor_pb2.FieldDescriptorProto
    for name, fields in _SCHEMA.items():
        described = file.message_type.add(name=name)
        for field, number, repeated, kind in fields:
            described.field.add(
                name=field,
                number=number,
                label=kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL,
                type=kinds.TYPE_MESSAGE if kind else kinds.TYPE_STRING,
                type_name=kind and f".v1.{kind}",
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("v1.Response"))


_Response = _response_class()


def read_pod_resources(socket: Path, own_pod: Pod | None) -> Allocations:
    """Returns the containers that each device is allocated to. Raises OSError if the kubelet gives no usable answer."""
    # Each call opens a new channel, because the kubelet makes a new socket whenever it restarts.
    options = [("grpc.max_receive_message_length", _LARGEST_ANSWER), ("grpc.default_authority", "localhost")]
    try:
        with grpc.insecure_channel(f"unix:{socket}", options) as channel:
            call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(_METHOD)
            response = _Response.FromString(call(b"", timeout=_TIMEOUT))
    except grpc.RpcError as error:
        raise OSError(f"{socket}: {error.details()}") from None
    except message.DecodeError:
        raise OSError(f"{socket}: the answer is not a list of pod resources") from None
    found: dict[str, dict[Owner, None]] = {}
    for pod in response.pods:
        # Skip the exporter's own pod and DCGM's pods. They claim every GPU with admin access, and the kubelet lists
        # such a claim like any other.
        is_own_pod = own_pod and pod.name == own_pod.name and own_pod.namespace in (pod.namespace, "")
        if is_own_pod or pod.name.startswith(_DCGM_PODS):
            continue
        for container in pod.containers:
            namespace, name = printable(pod.namespace), printable(pod.name)
            owner = Owner(pod_namespace=namespace, pod_name=name, container=printable(container.name))
            for device in (*_from_a_device_plugin(container), *_from_claims(container)):
                found.setdefault(device, {})[owner] = None
    return {device: tuple(owners) for device, owners in found.items()}


def _from_a_device_plugin(container: Any) -> Iterator[str]:
    for given in container.devices:
        for device in given.device_ids:
            if device.startswith(("GPU-", "MIG-")) or given.resource_name.startswith("nvidia.com/"):
                yield _SHARE.sub("", device)


def _from_claims(container: Any) -> Iterator[str]:
    """Yields the GPUs of a container's DRA claims as gpu-MINOR, and its MIG instances as gpu-MINOR-mig-START.

    START is the instance's first memory slice, which is different for each instance of a GPU.
    """
    for claim in container.claims:
        for resource in claim.resources:
            if resource.driver_name == _DRA_DRIVER:
                instance = _DRA_INSTANCE.fullmatch(resource.device_name)
                yield f"{instance[1]}-{instance[2] or instance[3]}" if instance else resource.device_name
