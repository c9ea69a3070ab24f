"""The table of errors that `doctor` recognises: how each is spelled, what can cause it, and what to do."""

from __future__ import annotations

import functools
from typing import Literal, NamedTuple

from gpu_health.model import xids
from gpu_health.model.policy import Policy
from gpu_health.model.reasons import ReasonName
from gpu_health.model.verdicts import Step

# Who is usually to blame for an error. "hardware" is only for errors that no program can cause. "node" is the node's
# set-up or driver, which only an admin can fix. "program" is the user's code, request or environment.
Blame = Literal["hardware", "node", "either", "program"]


class KnownError(NamedTuple):
    """An error that a user may give to `doctor` with --error or --log.

    `meaning` and `step` are true on any machine, also on one where nothing was tried.
    """

    name: str  # the name by which users know the error
    blame: Blame
    spellings: tuple[str, ...]  # Case, spaces and punctuation are ignored.
    codes: tuple[int, ...]
    meaning: str
    step: Step
    # The reasons of the conditions that can explain the error, likeliest first. `doctor` may give such a condition as
    # the cause even when CUDA works now.
    reasons: tuple[ReasonName, ...] = ()
    after_xid: bool = False  # whether a GPU fault during a job can cause this error
    secondary: bool = False  # This error usually follows another one, so any other error in the log is explained first.
    from_another_rank: bool = False  # whether a rank gets this secondary error when another rank has ended
    # CUDA's text for the error, if other programs print the same words. The words match only when the log marks them as
    # a CUDA error.
    common_words: str = ""
    if_cuda_works: str = ""  # what to add to the meaning when CUDA works here, and `doctor` finds no cause
    step_if_cuda_works: Step | None = None  # what replaces the step then
    xid: int | None = None  # the Xid's number, if the error is an Xid
    xid_is_fatal: bool = False  # whether the user gave a kernel log line that marks the Xid as critical


_RUN_WHERE_IT_FAILED = Step(
    "Run doctor in the job and on the node where your program failed, with the same environment"
)
_FIND_THE_KERNEL = Step("To find the kernel, run the job again with CUDA_LAUNCH_BLOCKING=1, or under compute-sanitizer")
_TELL_ADMIN = Step("Run the job again on another GPU, and tell your admin on which node it failed, and when")
_NEWER_BUILD = Step("Install a build of your framework that supports this GPU and this driver's CUDA version")
_HIDES_DEVICES: tuple[ReasonName, ...] = (
    "visible_devices_invalid", "no_visible_devices", "mig_no_instances", "torch_miscounts", "torch_without_cuda"
)  # fmt: skip
_NOT_NOW = "This error does not happen here now."
_DEFAULT_POLICY = Policy()

# fmt: off
KNOWN_ERRORS = (
    KnownError(
        "CUDA-capable device(s) is/are busy or unavailable", "either",
        ("is/are busy or unavailable", "devices are busy or unavailable", "device is busy or unavailable",
         "CUDA_ERROR_DEVICE_UNAVAILABLE", "cudaErrorDevicesUnavailable", "CUDA_ERROR_CONTEXT_ALREADY_IN_USE",
         "exclusive-thread device already in use"), (46, 216),
        "A GPU refused a new context. It was held by another process in exclusive mode, had MIG on with no instance, "
        "or needed a reset.", _RUN_WHERE_IT_FAILED,
        ("exclusive_held", "mig_no_instances", "compute_prohibited", "vgpu_unlicensed", "exclusive_mode"),
        after_xid=True, common_words="busy or unavailable", if_cuda_works=_NOT_NOW),
    KnownError(
        "invalid device ordinal", "program",
        ("invalid device ordinal", "CUDA_ERROR_INVALID_DEVICE", "AssertionError: Invalid device id",
         "but torch.cuda.device_count() is", "device < num_gpus INTERNAL ASSERT FAILED"), (101,),
        "The program asked for cuda:N, but N is too high: the visible devices are numbered from 0.",
        Step("Start no more ranks on a node than it has devices, and choose the device by the local rank, not the "
             "global one. Load checkpoints with map_location='cpu'"),
        ("device_out_of_range", "torch_miscounts", "visible_devices_invalid", "visible_devices_masks")),
    KnownError(
        "no CUDA-capable device is detected", "either",
        ("no CUDA-capable device is detected", "CUDA_ERROR_NO_DEVICE", "No CUDA GPUs are available",
         "cudaErrorNoDevice", "cuda.is_available() is False", "cuda.is_available() returns False",
         "ProcessGroupNCCL is only supported with GPUs"), (100,),
        "CUDA saw no device. The job was given no GPU, CUDA_VISIBLE_DEVICES hid the GPUs, or they could not be used.",
        _RUN_WHERE_IT_FAILED, _HIDES_DEVICES,
        if_cuda_works="CUDA does see devices here, so the program or its launcher had a different environment, or "
                      "changes CUDA_VISIBLE_DEVICES itself."),
    KnownError(
        "torch.cuda.device_count() is 0", "program",
        ("device_count() is 0", "device_count() returns 0", "device_count() == 0"), (),
        "PyTorch counted no device. PyTorch 1.13 has this bug when CUDA_VISIBLE_DEVICES contains a UUID.",
        Step("Run doctor in the job, with --python set to your program's interpreter"),
        ("torch_miscounts", *_HIDES_DEVICES)),
    KnownError(
        "operation not supported", "either",
        ("CUDA_ERROR_NOT_SUPPORTED", "cudaErrorNotSupported"), (801,),
        "Either the GPU could make no context, or the program used a feature that the GPU lacks, such as managed "
        "memory on a vGPU, or CUDA IPC or expandable segments where they are not supported.",
        Step("Turn that feature off; the traceback shows the call. If the first CUDA call failed, tell your admin"),
        ("probe_failed", "reset_required", "vgpu_unlicensed"), common_words="operation not supported",
        if_cuda_works="CUDA works here now, so such a feature is the likely cause."),
    KnownError(
        "OS call failed or operation not supported on this OS", "either",
        ("OS call failed or operation not supported", "CUDA_ERROR_OPERATING_SYSTEM", "cudaErrorOperatingSystem"),
        (304,),
        "The system refused a system call that CUDA made, for example in a sandbox or where /proc is hidden.",
        _RUN_WHERE_IT_FAILED, if_cuda_works=_NOT_NOW),
    KnownError(
        "out of memory", "program",
        ("CUDA out of memory", "cudaErrorMemoryAllocation", "OutOfMemoryError: Out of memory allocating",
         "CUBLAS_STATUS_ALLOC_FAILED", "OOM when allocating tensor", "RESOURCE_EXHAUSTED: Out of memory",
         "CUDA_ERROR_OUT_OF_MEMORY", "cudaMalloc failed: out of memory"), (2,),
        "The program asked for more GPU memory than was free.",
        Step("Use a smaller batch or model, or a GPU with more free memory"), ("memory_full", "memory_unaccounted"),
        common_words="out of memory"),
    KnownError(
        "Torch not compiled with CUDA enabled", "program",
        ("Torch not compiled with CUDA enabled",), (),
        "The program's PyTorch is a build without CUDA.", Step("Install a CUDA build of PyTorch into the job's Python"),
        ("torch_without_cuda",)),
    KnownError(
        "CUDA driver version is insufficient", "program",
        ("CUDA driver version is insufficient", "cudaErrorInsufficientDriver",
         "NVIDIA driver on your system is too old", "requirement error: unsatisfied condition: cuda"), (35,),
        "The program was built for a newer CUDA than the driver supports, or found no libcuda at all.",
        _NEWER_BUILD, ("torch_without_cuda",)),
    KnownError(
        "no kernel image is available for execution on the device", "program",
        ("no kernel image is available", "CUDA_ERROR_NO_BINARY_FOR_GPU", "cudaErrorNoKernelImageForDevice",
         "is not compatible with the current PyTorch installation", "invalid device function"), (98, 209),
        "The program has no code for this GPU's architecture.", _NEWER_BUILD),
    KnownError(
        "the provided PTX was compiled with an unsupported toolchain", "program",
        ("PTX was compiled with an unsupported toolchain", "CUDA_ERROR_UNSUPPORTED_PTX_VERSION"), (222,),
        "The program's kernels were compiled by a newer CUDA than the driver can translate.", _NEWER_BUILD),
    KnownError(
        "no NVIDIA driver", "either",
        ("Found no NVIDIA driver on your system", "libcuda.so.1: cannot open shared object file",
         "couldn't communicate with the NVIDIA driver", "CUDA driver is a stub library", "CUDA_ERROR_STUB_LIBRARY"),
        (34,),
        "The program found no driver. That happens on a login node, in a container without GPUs, or with the "
        "toolkit's stubs folder on LD_LIBRARY_PATH.",
        _RUN_WHERE_IT_FAILED, if_cuda_works=_NOT_NOW),
    KnownError(
        "driver/library version mismatch", "node",
        ("Driver/library version mismatch", "unsupported display driver / cuda driver combination",
         "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "forward compatibility was attempted on non supported HW",
         "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE"), (803, 804),
        "The driver's libraries didn't match the kernel module. That happens after an upgrade, or with a compat "
        "folder on LD_LIBRARY_PATH.",
        _RUN_WHERE_IT_FAILED, if_cuda_works=_NOT_NOW),
    KnownError(
        "system not yet initialized", "node",
        ("system not yet initialized", "CUDA_ERROR_SYSTEM_NOT_READY", "cudaErrorSystemNotReady"), (802,),
        "The node's NVLink fabric was not up yet, for example just after a boot.", _TELL_ADMIN,
        if_cuda_works=_NOT_NOW, step_if_cuda_works=_RUN_WHERE_IT_FAILED),
    KnownError(
        "an MPS error", "either",
        ("MPS client failed to connect", "MPS server is not ready", "CUDA_ERROR_MPS_",
         "between the MPS server and the MPS client failed", "required to create MPS client have been exhausted",
         "MPS client has been terminated by the server"), (805, 806, 807, 808, 809, 810),
        "The MPS daemon had ended, had too many clients, or belonged to another user.",
        _RUN_WHERE_IT_FAILED, if_cuda_works=_NOT_NOW),
    KnownError(
        "Failed to initialize NVML: Unknown Error", "node",
        ("Failed to initialize NVML: Unknown Error",), (),
        "A container gets this error when it loses its GPUs, for example after systemctl daemon-reload on its host.",
        Step("Restart that container or pod"), ("query_failed",)),
    KnownError(
        "Failed to initialize NVML: Insufficient Permissions", "node",
        ("NVML: Insufficient Permissions", "GPU access blocked by the operating system"), (),
        "That process was not allowed to open the GPUs' device files.", _RUN_WHERE_IT_FAILED,
        ("no_permission",), if_cuda_works=_NOT_NOW),
    KnownError(
        "could not select device driver with capabilities: [[gpu]]", "node",
        ("with capabilities: [[gpu]]",), (),
        "Docker has no NVIDIA Container Toolkit, so it can't give a container any GPU.",
        Step("Ask your admin to install the toolkit on the host, and to restart Docker")),
    KnownError(
        "CUDA driver initialization failed", "either",
        ("CUDA driver initialization failed",), (),
        "CUDA could not start. Either the process was forked after its parent had used CUDA, or the node has a fault.",
        _RUN_WHERE_IT_FAILED,
        if_cuda_works="CUDA starts here, so the process was forked, or it ran elsewhere.",
        step_if_cuda_works=Step(
            "Start worker processes with multiprocessing's 'spawn' method, and run doctor where the job failed")),
    KnownError(
        "Cannot re-initialize CUDA in forked subprocess", "program",
        ("Cannot re-initialize CUDA in forked subprocess", "CUDA_ERROR_NOT_INITIALIZED"), (3,),
        "The usual cause is a process that was forked after its parent had used CUDA.",
        Step("Do not use CUDA in worker processes, or start them with multiprocessing's 'spawn' method"),
        common_words="initialization error"),
    KnownError(
        "a refused kernel launch", "program",
        ("invalid configuration argument", "too many resources requested for launch",
         "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"), (9, 701),
        "A kernel was launched with an empty grid, or with more threads, blocks or registers than this GPU allows. "
        "The GPU is not at fault.", _FIND_THE_KERNEL),
    KnownError(
        "device-side assert triggered", "program",
        ("device-side assert triggered", "CUDA_ERROR_ASSERT"), (710,),
        "An assertion in a kernel failed, usually because an index or label is out of range. It is the program's bug.",
        _FIND_THE_KERNEL),
    KnownError(
        "an illegal memory access was encountered", "program",
        ("illegal memory access was encountered", "CUDA_ERROR_ILLEGAL_ADDRESS",
         "illegal instruction was encountered", "CUDA_ERROR_ILLEGAL_INSTRUCTION",
         "CUDA_ERROR_MISALIGNED_ADDRESS", "cudaErrorIllegalAddress"), (700, 715, 716),
        "A kernel used an invalid address or instruction. A bug in the program is the usual cause.",
        _FIND_THE_KERNEL, after_xid=True, common_words="misaligned address"),
    KnownError(
        "unspecified launch failure", "either",
        ("unspecified launch failure", "CUDA_ERROR_LAUNCH_FAILED", "cudaErrorLaunchFailure"), (719,),
        "A kernel ended abnormally. Either the program or the GPU can cause that.", _FIND_THE_KERNEL, after_xid=True),
    KnownError(
        "the launch timed out and was terminated", "either",
        ("the launch timed out and was terminated", "CUDA_ERROR_LAUNCH_TIMEOUT"), (702,),
        "A kernel ran for longer than the watchdog allows on a GPU that also drives a display.",
        Step("Use shorter kernels, or a GPU with no display"), after_xid=True),
    KnownError(
        "uncorrectable ECC error encountered", "hardware",
        ("uncorrectable ECC error encountered", "CUDA_ERROR_ECC_UNCORRECTABLE", "cudaErrorECCUncorrectable"), (214,),
        "The GPU's memory failed. The hardware, not your program, ended the job.", _TELL_ADMIN,
        ("ecc_uncorrectable", "row_remap_pending"), after_xid=True),
    KnownError(
        "uncorrectable NVLink error", "hardware",
        ("uncorrectable NVLink error", "CUDA_ERROR_NVLINK_UNCORRECTABLE"), (220,),
        "A link between GPUs failed. The hardware, not your program, ended the job.", _TELL_ADMIN,
        ("nvswitch_fault", "nvlink_down"), after_xid=True),
    KnownError(
        "invalid access of peer GPU memory over NVLink or a hardware error", "either",
        ("Invalid access of peer GPU memory over nvlink", "CUDA_ERROR_CONTAINED"), (226,),
        "Either a peer GPU's memory went away (for example, because another rank died), or a GPU or link failed.",
        _TELL_ADMIN, ("nvswitch_fault", "nvlink_down"), after_xid=True, secondary=True, from_another_rank=True),
    KnownError(
        "device doesn't have valid Grid license", "node",
        ("have valid Grid license", "CUDA_ERROR_DEVICE_NOT_LICENSED"), (102,),
        "The vGPU had no licence.", _TELL_ADMIN, ("vgpu_unlicensed",), if_cuda_works=_NOT_NOW,
        step_if_cuda_works=_RUN_WHERE_IT_FAILED),
    KnownError(
        "GPU is lost", "hardware",
        ("GPU has fallen off the bus", "GPU is lost", "Unable to determine the device handle for GPU"), (),
        "The driver lost a GPU. The hardware, not your program, ended the job.", _TELL_ADMIN, ("gpu_lost",),
        after_xid=True),
    KnownError(
        "a hung driver", "node",
        ("BUG: soft lockup", "nvidia-smi hangs"), (),
        "A hang of nvidia-smi with a soft lockup in the kernel log means that the driver hung.",
        _TELL_ADMIN, ("driver_hung", "driver_lockup"), after_xid=True, if_cuda_works="It is not hung here now."),
    KnownError(
        "Duplicate GPU detected", "program",
        ("Duplicate GPU detected",), (),
        "Two NCCL ranks chose the same GPU.",
        Step("Call torch.cuda.set_device(local_rank) in each rank, and start no more ranks than GPUs")),
    KnownError(
        "unknown error", "either",
        ("CUDA unknown error", "cudaErrorUnknown", "CUDA_ERROR_UNKNOWN"), (999,),
        "CUDA gave no reason.", _RUN_WHERE_IT_FAILED, after_xid=True, secondary=True,
        common_words="unknown error", if_cuda_works=_NOT_NOW),
    KnownError(
        "a cuBLAS or cuDNN failure", "either",
        ("CUBLAS_STATUS_NOT_INITIALIZED", "CUBLAS_STATUS_EXECUTION_FAILED", "CUBLAS_STATUS_INTERNAL_ERROR",
         "CUDNN_STATUS_NOT_INITIALIZED", "CUDNN_STATUS_EXECUTION_FAILED", "CUDNN_STATUS_INTERNAL_ERROR"), (),
        "This error usually comes from an earlier kernel's error, or from too little free GPU memory.",
        _FIND_THE_KERNEL, ("memory_full",), after_xid=True, secondary=True),
    KnownError(
        "an NCCL failure", "either",
        ("NCCL error", "ncclUnhandledCudaError", "ncclSystemError", "ncclRemoteError", "ncclInternalError",
         "Watchdog caught collective operation timeout"), (),
        "One rank failed or fell behind, or the network failed. Look for the cause in the rank that failed first.",
        Step("Run the job again with NCCL_DEBUG=INFO, and run doctor on each of the job's nodes"),
        ("nvswitch_fault", "nvlink_down", "fabric_degraded"), after_xid=True, secondary=True, from_another_rank=True),
)
# fmt: on


@functools.cache
def of_xid(number: int, is_fatal: bool) -> KnownError:
    """Returns the error for an Xid that a user gave, as the default settings judge it."""
    return explained(KnownError(f"Xid {number}", "either", (), (), "", _TELL_ADMIN, xid=number, xid_is_fatal=is_fatal))


def explained(error: KnownError, policy: Policy = _DEFAULT_POLICY) -> KnownError:
    """Returns the error with the meaning and the blame that it has at this site.

    Only an Xid changes, because the site's settings decide its severity. An Xid that ends no job is secondary.
    """
    if error.xid is None:
        return error
    blame = xids.blame(error.xid, xids.severity(error.xid, error.xid_is_fatal, policy))
    error = error._replace(
        meaning=f"{xids.lookup(error.xid).description}. {xids.BLAME_SENTENCES[blame]}",
        blame="either" if blame == "none" else blame,
        secondary=blame == "none",
    )
    if error.xid not in xids.XIDS:
        return error
    explain = Step("Read what the Xid means and what to do", f"gpu-health-exporter explain {error.xid}")
    return error._replace(step=_FIND_THE_KERNEL if blame == "program" else explain, after_xid=True)
