"""All the kernels as one module, for each kind of GPU."""

from gpu_health.stress import compute_kernels, memory_kernels

FIRST_WITH_TENSOR_CORES = 70

# (lowest compute capability, PTX version, target). Driver 418 takes PTX up to 6.4, and compiles it for any later GPU.
TARGETS = ((75, "6.3", "sm_75"), (70, "6.3", "sm_70"), (50, "6.0", "sm_50"), (0, "6.0", "sm_35"))


def source(capability: int) -> bytes:
    version, target = next((version, target) for lowest, version, target in TARGETS if capability >= lowest)
    tensor = compute_kernels.TENSOR_SOURCE if capability >= FIRST_WITH_TENSOR_CORES else ""
    header = f".version {version}\n.target {target}\n.address_size 64\n"
    return (header + memory_kernels.SOURCE + compute_kernels.SOURCE + tensor).encode()
