"""The simulator shares our assumptions, so these hold them against NVIDIA's own headers, tools and libraries."""

import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path

import pynvml
import pytest

from gpu_health.children.probe import cuda, ptx
from gpu_health.children.stress import answer_kernels
from gpu_health.children.stress import cuda as stress_cuda
from gpu_health.children.stress import kernels as stress_ptx
from gpu_health.children.stress.main import OUR_ERRORS
from gpu_health.model.readings import READINGS, Call, Field, Gpm, Number
from gpu_health.simulator.cuda_library import ERRORS
from programs import TOOLS, missing, need
from rig import Exporter, becomes, run
from tools.realcard import job

DRIVER_OF_THE_HEADER = (580, 82)  # the pinned nvml.h lacks the fields of later drivers
# For each argument: its size, whether it is a pointer, and the size of what it points to (0 for "anything").
CHECKER = """
#include <cstddef>
#include <type_traits>
#include <tuple>
template <class T> constexpr size_t size() { if constexpr (std::is_scalar_v<T>) return sizeof(T); else return 0; }
template <int N, class... A> constexpr bool fits(CUresult (*)(A...), size_t own, bool pointer, size_t target) {
  using T = std::tuple_element_t<N, std::tuple<A...>>;
  return sizeof(T) == own && std::is_pointer_v<T> == pointer && (!target || size<std::remove_pointer_t<T>>() == target);
}
template <class... A> constexpr int arity(CUresult (*)(A...)) { return sizeof...(A); }
"""


def nvidia(pattern):
    return next((TOOLS / "nvidia").glob(pattern), None) or missing(f"NVIDIA's {pattern.rpartition('/')[2]}")


def compiles(header, preamble, claims):
    source = f"{preamble}\n" + "".join(f"static_assert({claim});\n" for claim in claims)
    folder = nvidia(f"cuda13/**/{header}").parent
    command = [need("g++"), "-std=c++17", "-fsyntax-only", "-w", f"-I{folder}", "-xc++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_prototypes_and_constants_match_cuda_h():
    constants = vars(cuda) | vars(stress_cuda)
    claims = [f"{name} == {value}" for name, value in constants.items() if name.startswith(("CU_", "CUDA_"))]
    claims += [f"{name} == {code}" for code, name in OUR_ERRORS.items()]
    claims += [f"{name.decode()} == {code}" for code, name in ERRORS.items()]
    claims += ["sizeof(CUuuid) == 16", "CU_COMPUTEMODE_PROHIBITED == 2", "CU_COMPUTEMODE_EXCLUSIVE_PROCESS == 3"]
    for symbol, parameters in (stress_cuda.PROTOTYPES | job.PROTOTYPES).items():
        claims.append(f"arity({symbol}) == {len(parameters)}")
        for place, kind in enumerate(parameters):
            target = ctypes.sizeof(kind._type_) if issubclass(kind, ctypes._Pointer) else 0
            pointer = bool(target) or kind in (ctypes.c_void_p, ctypes.c_char_p)
            claims.append(f"fits<{place}>({symbol}, {ctypes.sizeof(kind)}, {int(pointer)}, {target})")
    # With this macro, the header declares every symbol under the name that the library exports.
    compiles("cuda.h", f"#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>\n{CHECKER}", claims)


def test_calls_that_skip_pynvml_have_the_signature_that_we_assume():
    numbers = {source for row in READINGS for source in row.sources if isinstance(source, Number)}
    numbers |= {Number(f"nvmlDeviceGet{name}") for name in ("ComputeMode", "NumaNodeId")}
    numbers.add(Number("nvmlDeviceGetNvLinkState", (0,)))
    claims = []
    for function, arguments in numbers:
        claims += [f"arity({function}) == {len(arguments) + 2}", f"fits<{len(arguments) + 1}>({function}, 8, 1, 4)"]
        claims += [f"fits<{place + 1}>({function}, 4, 0, 0)" for place in range(len(arguments))]
    compiles("nvml.h", f"#include <nvml.h>\n{CHECKER.replace('CUresult', 'nvmlReturn_t')}", claims)


def test_layouts_and_numbers_match_nvml_h():
    sources = {source for row in READINGS for source in row.sources}
    fields = (each for each in sources if isinstance(each, Field) and each.first_driver <= DRIVER_OF_THE_HEADER)
    names = [f"NVML_FI_DEV_{each.name}" for each in fields]
    names += [f"NVML_GPM_METRIC_{each.name}" for each in sources if isinstance(each, Gpm)]
    assert all(
        hasattr(pynvml, each.function) for each in sources if isinstance(each, Call) and each.function[:4] == "nvml"
    )
    structs = {
        "nvmlGpuFabricInfo_t": pynvml.c_nvmlGpuFabricInfo_t,
        "nvmlGpuFabricInfo_v2_t": pynvml.c_nvmlGpuFabricInfo_v2_t,
        "nvmlGpuFabricInfo_v3_t": pynvml.c_nvmlGpuFabricInfo_v3_t,
        "nvmlEccSramErrorStatus_v1_t": pynvml.c_nvmlEccSramErrorStatus_v1_t,
        "nvmlRepairStatus_v1_t": pynvml.c_nvmlRepairStatus_t,
        "nvmlEventData_t": pynvml.c_nvmlEventData_t,
    }
    claims = [f"{name} == {getattr(pynvml, name)}" for name in names]
    claims += [f"sizeof({name}) == {ctypes.sizeof(struct)}" for name, struct in structs.items()]
    claims += [
        "sizeof(nvmlProcessInfo_v1_t) == 16",
        "sizeof(nvmlProcessInfo_t) == 24",
        "offsetof(nvmlProcessInfo_t, usedGpuMemory) == 8",
    ]
    claims += ["sizeof(nvmlFieldValue_t) == 40", "offsetof(nvmlFieldValue_t, valueType) == 24"]
    members = ("DOUBLE", "UNSIGNED_INT", "UNSIGNED_LONG", "UNSIGNED_LONG_LONG", "SIGNED_LONG_LONG", "SIGNED_INT")
    claims += [f"NVML_VALUE_TYPE_{name} == {number}" for number, name in enumerate(members)]
    compiles("nvml.h", "#include <cstddef>\n#include <nvml.h>", claims)


@pytest.mark.parametrize(
    ("toolkit", "architectures"), [("cuda11", (35, 50, 60, 70, 75)), ("cuda13", (75, 80, 86, 89, 90, 100, 120))]
)
def test_kernel_assembles_for_every_gpu_that_would_be_given_it(tmp_path, toolkit, architectures):
    ptxas = nvidia(f"{toolkit}/**/ptxas")
    for architecture in architectures:
        for source in ptx.sources(architecture):
            (tmp_path / "probe.ptx").write_bytes(source)
            subprocess.run(
                [ptxas, f"-arch=sm_{architecture}", "probe.ptx", "-o", "probe.cubin"], cwd=tmp_path, check=True
            )
            assert ptx.ENTRY in (tmp_path / "probe.cubin").read_bytes()


@pytest.mark.parametrize(
    ("toolkit", "architectures"),
    [
        ("cuda11", (35, 37, 50, 52, 60, 61, 70, 72, 75, 80, 86, 90)),
        ("cuda13", (75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)),
    ],
)
def test_the_kernels_of_qualify_assemble_for_every_gpu_and_stay_in_registers(tmp_path, toolkit, architectures):
    """Spills would be local memory, which the driver allocates at the first launch, when none is left."""
    ptxas = nvidia(f"{toolkit}/**/ptxas")
    for architecture in architectures:
        modules = [stress_ptx.source(architecture), answer_kernels.source(architecture)]
        units = ["fp32", "fp64", *(["tensor"] if architecture >= 70 else [])]
        others = ["fill", "check", "shared_memory_answer"]
        if architecture >= 80:
            modules += [stress_ptx.BF16_TRIAL, stress_ptx.bf16_source(), answer_kernels.bf16_source()]
            units.append("bf16")
            others.append("nothing")
        log = ""
        for module in modules:
            (tmp_path / "all.ptx").write_bytes(module)
            command = [ptxas, "-v", "--warning-as-error", f"-arch=sm_{architecture}", "all.ptx", "-o", "all.cubin"]
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            log += done.stderr
        stacks = dict(re.findall(r"properties for (\w+)\s+(\d+) bytes stack", log))
        assert stacks == dict.fromkeys([*units, *(f"{unit}_answer" for unit in units), *others], "0")
        # A kernel with shared memory of a fixed size could not be given all that a block may have.
        assert not re.search(r"[1-9]\d* bytes smem", log)


@pytest.mark.skipif(os.path.exists("/proc/driver/nvidia"), reason="a kernel module is loaded here")
def test_real_libraries_with_no_kernel_module(node):
    library = nvidia("driver/**/current/libcuda.so.1")
    exported = subprocess.run([need("nm"), "-D", "--defined-only", library], capture_output=True, text=True).stdout
    assert stress_cuda.PROTOTYPES.keys() <= set(re.findall(r"\w+", exported))

    real = {"LD_LIBRARY_PATH": str(library.parent)}
    # As root, these libraries would leave a /dev/nvidiactl on the machine.
    without_mknod = [need("setpriv"), "--bounding-set=-mknod"] if os.geteuid() == 0 else []
    program = [*without_mknod, sys.executable, "-m", "gpu_health"]
    command = [*program, *node.paths(), "--poll.interval=200ms"]
    node.exporters.append(exporter := Exporter(command, node.folder / "log", real))
    exporter.wait_for_port()
    becomes(lambda: (exporter.value("gpu_exporter_worker_starts_total") or 0) >= 3, True)
    assert exporter.node_reasons() == {"driver_not_loaded"}
    assert "NVML error 9" in exporter.condition("driver_not_loaded")["message"]
    assert str(library.parent) not in Path(f"/proc/{exporter.process.pid}/maps").read_text()
    done = run("doctor", *node.paths(), env=real, program=program)
    assert (done.returncode, "kernel module is not loaded" in done.stdout) == (1, True)
