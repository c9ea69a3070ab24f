"""The entry points of the child processes on a simulated node. Each runs the real code with a simulated library."""


def worker() -> None:
    from gpu_health.children.nvml.main import main
    from gpu_health.simulator.nvml_library import NvmlLibrary

    main(NvmlLibrary())


def probe() -> None:
    from gpu_health.children.probe.main import main
    from gpu_health.simulator.cuda_library import CudaLibrary
    from gpu_health.simulator.world import World

    World().delay_exit()
    main(CudaLibrary())


def stress() -> None:
    from gpu_health.children.stress.main import main
    from gpu_health.simulator.stress_library import StressLibrary

    main(StressLibrary())
