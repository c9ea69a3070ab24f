"""The children's entry points on a simulated node: the real code, given the simulator's libraries."""


def worker() -> None:
    from gpu_health.children.worker import main
    from gpu_health.simulator.nvml_library import NvmlLibrary

    main(NvmlLibrary())


def probe() -> None:
    from gpu_health.children.probe import main
    from gpu_health.simulator.cuda_library import CudaLibrary

    main(CudaLibrary())
