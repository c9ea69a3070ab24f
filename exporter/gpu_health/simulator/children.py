"""The children's entry points on a simulated node: the real code, given the simulator's libraries."""


def worker() -> None:
    from gpu_health.simulator.nvml_library import NvmlLibrary
    from gpu_health.worker.main import main

    main(NvmlLibrary())


def probe() -> None:
    from gpu_health.probe.main import main
    from gpu_health.simulator.cuda_library import CudaLibrary

    main(CudaLibrary())


def stress() -> None:
    from gpu_health.simulator.stress_library import StressLibrary
    from gpu_health.stress.main import main

    main(StressLibrary())
