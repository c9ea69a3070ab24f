"""`doctor --error` and `--log`, on text as people really save it."""

import gzip
import os
import random
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_health.common.errors import BadSetting
from gpu_health.doctor import job_log
from gpu_health.doctor.known_errors import KNOWN_ERRORS

LOG = "époque 3\n[rank1]: RuntimeError: CUDA error: invalid device ordinal\n"
ORDINAL = "invalid device ordinal"


def traceback(message, rank=None):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 4, in <module>', "    main()", message]
    return "".join(f"{line}\n" if rank is None else f"[rank{rank}]: {line}\n" for line in lines)


def steps(count):
    return "".join(f"step {step} loss 0.5\n" for step in range(count))


OOM_TEXT = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
ECC_TEXT = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
OOM, ECC, KEY_ERROR = traceback(OOM_TEXT), traceback(ECC_TEXT), traceback("KeyError: 'label'")
WARNED = "| WARNING | trainer | OOM: Ran out of memory with exception: CUDA out of memory. Tried to allocate 68 MiB\n"
ILLEGAL = traceback("RuntimeError: CUDA error: an illegal memory access was encountered")
LAUNCH = traceback("RuntimeError: CUDA error: unspecified launch failure")
PEER = traceback("RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error", 2)
NCCL = "[rank0]:[E104 11:00:00.1 ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught collective operation timeout\n"
LAUNCHER = traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2027-01-04T11:00:00 DUE TO TIME LIMIT ***\n"
FRAMES = "frame #3: c10d::ProcessGroupNCCL::watchdog() + 0x10c (0x7f in libtorch_cuda.so)\n" * 3000
CANNOT_START = "cuda/__init__.py:1: UserWarning: CUDA initialization: Error 802: system not yet initialized\n"
SHORT_NAMES = {
    "out of memory": "oom", "ECC": "ecc", "illegal": "illegal", "launch": "launch", "peer": "peer", "NCCL": "nccl",
    "ordinal": "ordinal", "lost": "lost", "not yet": "fabric", "no CUDA-capable": "no device",
}  # fmt: skip


def summary(reported):
    """Returns short names for the errors that may have ended the job, and for those that it survived."""

    def short(error):
        return next((short for words, short in SHORT_NAMES.items() if words in error.name), error.name)

    return list(map(short, reported.errors)), list(map(short, reported.survived))


def names(complaint):
    return [error.name for error in complaint.errors]


def test_each_spelling_and_code_means_its_own_error():
    for error in KNOWN_ERRORS:
        for text in (*error.spellings, *map(str, error.codes), error.name):
            if not text.startswith(("a ", "an MPS", "an NCCL", "no NVIDIA")):  # our own names for a family
                assert names(job_log.from_text(text))[:1] == [error.name], text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "CUDA error: operation not supported\nall CUDA-capable devices are busy or unavailable",
            "operation not supported",
        ),
        ("NCCL error in ProcessGroupNCCL.cpp\nCUDA out of memory. Tried to allocate", "out of memory"),
        ("busy or unavailable", KNOWN_ERRORS[0].name),
        ("error 802", "system not yet initialized"),
        ("are busy or unavailable", KNOWN_ERRORS[0].name),
        ("Xid 46", "Xid 46"),
        ("CUDA error: invalid device function", "no kernel image is available for execution on the device"),
        ("step 1: TORCH_NCCL_ASYNC_ERROR_HANDLING=1; slurmstepd: out of memory; Operation not supported", None),
        ("", None),
    ],
)
def test_the_root_comes_first(text, expected):
    assert next(iter(names(job_log.from_text(text))), None) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("RuntimeError: cuda runtime error (801) : operation not supported at a.cpp:245", "operation not supported"),
        ("RuntimeError: cuda runtime error (71) : operation not supported at a.cpp:245", "operation not supported"),
        ("RuntimeError: CUDA driver error: operation not supported", "operation not supported"),
        ("Unexpected error from cudaGetDeviceCount(). Error 801: operation not supported", "operation not supported"),
        ("Error 304: OS call failed or operation not supported on this OS", "OS call failed"),
        ("RuntimeError: CUDA driver error: out of memory", "out of memory"),
        ("NCCL WARN Cuda failure 'out of memory'", "out of memory"),
        ("NCCL WARN Cuda failure 999 'unknown error'", "unknown error"),
        ("cudaErrorInitializationError", "Cannot re-initialize"),
        ("RuntimeError: device >= 0 && device < num_gpus INTERNAL ASSERT FAILED at", ORDINAL),
        ("CUDA error 46 at main.cu:12", "CUDA-capable device(s)"),
        ("cuInit(0) failed with error code 999.", "unknown error"),
        ("cudaGetDeviceCount returned 802", "system not yet initialized"),
        ("NVRM: Xid (PCI:0000:1a:00): 94, pid=1, name=python", "Xid 94"),
        ("cudaGetDeviceCount returned 0; cuInit: 2.5 s; cuInit: 100ms; CUDA error at line 100; txid 79", None),
        ("all 8 workers are busy or unavailable; error 12: out of memory; MySQL: unknown error", None),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_each_programs_way_to_write_an_error(line, expected, encoding):
    found = job_log.from_bytes(f"step 1\n{line}\n12:00 done\n".encode(encoding)).errors
    assert [error.name[: len(expected or "")] for error in found] == ([expected] if expected else [])


@pytest.mark.parametrize(
    "data",
    [
        *(LOG.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        LOG.replace("\n", "\r\n").replace("device ", "device\r\n  ").encode(),
        LOG.replace("invalid", "\x1b[1;31minvalid\x1b[0m").encode(),
        LOG.replace("device ", "device │\n│\u00a0").encode(),
        b"\xff\xfe\x00" * 1000 + LOG.encode(),
    ],
    ids=range(10),
)
def test_files_as_they_are_saved(tmp_path, data):
    (tmp_path / "log").write_bytes(data)
    assert job_log.from_file(str(tmp_path / "log")) == job_log.from_text(ORDINAL)


def piped(path):
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as cat:
        return job_log.from_file(f"/dev/fd/{cat.stdout.fileno()}")


@pytest.fixture
def small_chunks(monkeypatch):
    for name, value in {"_CHUNK": 1024, "EACH_END": 4096, "STREAM_TIMEOUT": 600, "SEARCH_TIMEOUT": 600}.items():
        monkeypatch.setattr(job_log, name, value)


@pytest.mark.parametrize("read", [job_log.from_file, piped])
def test_the_middle_of_a_long_log_is_searched_while_there_is_time(tmp_path, monkeypatch, small_chunks, read):
    (tmp_path / "log").write_text(OOM + steps(2000) + "GPU is lost\n" + steps(2000) + LOG)
    whole = read(str(tmp_path / "log"))
    assert (summary(whole), whole.gaps) == ((["ordinal"], ["oom", "lost"]), ())
    monkeypatch.setattr(job_log, "SEARCH_TIMEOUT", 0)
    ends = read(str(tmp_path / "log"))
    assert (summary(ends), "were not searched" in ends.gaps[0]) == ((["ordinal"], ["oom"]), True)


@pytest.mark.parametrize("filler", [".", "\n"])
def test_no_border_between_chunks_hides_an_error(tmp_path, small_chunks, filler):
    for before in range(950, 1030):
        (tmp_path / "log").write_text(filler * before + "CUDA error: invalid device\nordinal")
        assert names(job_log.from_file(str(tmp_path / "log"))) == [ORDINAL], before


def test_a_huge_file_is_not_read_to_reach_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(job_log, "SEARCH_TIMEOUT", 0)
    with open(tmp_path / "log", "wb") as file:
        file.seek(2**38)
        file.write(LOG.encode())
    assert names(job_log.from_file(str(tmp_path / "log"))) == [ORDINAL]


def test_a_stream_that_never_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(job_log, "STREAM_TIMEOUT", 0.2)
    monkeypatch.setattr(job_log, "SEARCH_TIMEOUT", 0)
    os.mkfifo(tmp_path / "pipe")
    for path in (str(tmp_path / "pipe"), "/dev/zero"):
        assert "only the text that arrived within 200ms" in " ".join(job_log.from_file(path).gaps)


@pytest.mark.parametrize(("name", "words"), [("absent", "No such file"), (".", "directory"), ("log.gz", "compressed")])
def test_what_cannot_be_read(tmp_path, name, words):
    (tmp_path / "log.gz").write_bytes(gzip.compress(LOG.encode()))
    with pytest.raises(BadSetting, match=words):
        job_log.from_file(str(tmp_path / name))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.binary(max_size=40), st.binary(max_size=40))
def test_no_bytes_around_an_error_hide_it(before, after):
    assert ORDINAL in names(job_log.from_bytes(before + b"\n" + LOG.encode() + after))


# The log; the errors that may have ended the job; those that it survived.
# fmt: off
RANKINGS = {
    "only a warning": (WARNED, ["oom"], []),
    "a warning, then progress": (WARNED + steps(5), [], ["oom"]),
    "a warning, then the failure": (WARNED + ILLEGAL, ["illegal"], ["oom"]),
    "a warning, then a hang": (WARNED + steps(50) + NCCL, ["nccl"], ["oom"]),
    "a warning, then another exception": (WARNED + KEY_ERROR, [], ["oom"]),
    "a warning, then the time limit": (WARNED + TIME_LIMIT, [], ["oom"]),
    "a warning, then a normal end": (WARNED + "Training complete.\n", [], ["oom"]),
    "a warning, then the same error": (WARNED + steps(300) + OOM, ["oom"], []),
    "a search for the batch size": ((OOM + "Batch size 64 failed, trying batch size 32\n") * 3 + ILLEGAL,
                                    ["illegal"], ["oom"]),
    "a quiet search": ("64: CUDA out of memory\nBatch size 32 fits\n" + KEY_ERROR, [], ["oom"]),
    "retries that fail": (f"Attempt 1: {OOM_TEXT}\n" + traceback("RuntimeError: giving up"), ["oom"], []),
    "a search that fails": (OOM + "Retrying\n" + OOM + LAUNCHER, ["oom"], []),
    "another program's retry": (OOM + "wandb: Network error, retrying\n" + NCCL, ["oom", "nccl"], []),
    "a caught exception": (OOM + steps(20) + KEY_ERROR, [], ["oom"]),
    "a caught exception, then the time limit": (OOM + steps(20) + TIME_LIMIT, [], ["oom"]),
    "an exception with another name": (WARNED + traceback("omegaconf.errors.MissingValue: lr"), [], ["oom"]),
    "a progress bar": (OOM + "".join(f"\r{n}%|## | 3.1it/s" for n in range(300)) + "\n" + TIME_LIMIT, [], ["oom"]),
    "progress in unknown words": (OOM + "converged cell 17 of the mesh\n" * 3000, [], ["oom"]),
    "a restart": (ECC + steps(2000) + OOM, ["oom"], ["ecc"]),
    "a buffer written at the exit": (OOM + steps(100) + LAUNCHER + "Job finished\n", ["oom"], []),
    "other ranks go on": (traceback(OOM_TEXT, 3) + steps(500) + NCCL, ["oom", "nccl"], []),
    "other ranks hang": (OOM + TIME_LIMIT, ["oom"], []),
    "long stacks": (OOM + FRAMES + NCCL + FRAMES + LAUNCHER, ["oom", "nccl"], []),
    "a failed clean-up": (OOM + "During handling of the above exception, another exception occurred:\n" + KEY_ERROR,
                          ["oom"], []),
    "other ranks print first": (NCCL + PEER + OOM, ["oom", "peer", "nccl"], []),
    "hardware among a program's errors": (LAUNCH + ECC + ILLEGAL, ["ecc", "launch", "illegal"], []),
    "hardware, while other ranks go on": (ECC + steps(50) + ILLEGAL, ["ecc", "illegal"], []),
    "hardware in a warning": (f"WARNING: {ECC_TEXT}\n" + OOM, ["ecc", "oom"], []),
    "a hardware Xid": (ILLEGAL + "NVRM: Xid (PCI:0000:1a:00): 13, pid=1\nNVRM: Xid (PCI:0000:1a:00): 48, pid=1\n",
                       ["Xid 48", "illegal", "Xid 13"], []),
    "a kernel log": ("[ 1.000000] NVRM: Xid (PCI:0000:1a:00): 48, a\n" + "[ 2.000000] eth0: up\n" * 30_000,
                     ["Xid 48"], []),
    "NCCL's fatal warning": ("NCCL WARN Cuda failure 'out of memory'\n" + NCCL, ["oom", "nccl"], []),
    "one rank's own exception": (NCCL + traceback("KeyError: 'label'", 1) + PEER + LAUNCHER, [], []),
    "a survived exception": (KEY_ERROR + steps(300) + NCCL, ["nccl"], []),
    "ranks ended at the time limit": (TIME_LIMIT + NCCL, [], []),
    "a hang until the time limit": (NCCL + TIME_LIMIT, ["nccl"], []),
    "why there was no device": (CANNOT_START + traceback("RuntimeError: No CUDA GPUs are available"),
                                ["fabric", "no device"], []),
    "it went on without CUDA": (CANNOT_START + KEY_ERROR, [], ["fabric"]),
}
# fmt: on


@pytest.mark.parametrize(("log", "errors", "survived"), RANKINGS.values(), ids=RANKINGS)
def test_what_ended_the_job(log, errors, survived):
    reported = job_log.from_text(log)
    assert summary(reported) == (errors, survived)
    assert job_log.combined([reported]) == job_log.combined([reported, job_log.from_text("")]) == reported


@pytest.mark.parametrize(
    ("logs", "errors", "survived"),
    [
        ((steps(50) + WARNED, ILLEGAL), ["illegal"], ["oom"]),
        ((WARNED, KEY_ERROR), [], ["oom"]),
        ((WARNED, WARNED), ["oom"], []),
        ((WARNED + steps(50), OOM), ["oom"], []),
        ((NCCL, PEER, LAUNCH, ILLEGAL), ["illegal", "launch", "peer", "nccl"], []),
        ((OOM, ECC), ["ecc", "oom"], []),
        ((NCCL, KEY_ERROR), [], []),
        ((OOM, steps(3000) + "Training complete\n"), ["oom"], []),
    ],
)
def test_several_logs_of_one_job(logs, errors, survived):
    for in_order in (logs, logs[::-1]):
        assert summary(job_log.combined(map(job_log.from_text, in_order))) == (errors, survived)


@pytest.mark.parametrize("seed", range(40))
def test_the_cause_wins_whatever_the_job_survived_and_whatever_other_ranks_print(tmp_path, small_chunks, seed):
    chance = random.Random(seed)
    harmless = (WARNED, OOM, ILLEGAL, ECC, KEY_ERROR, NCCL, CANNOT_START)
    past = "".join(chance.choice(harmless) + steps(chance.randint(1000, 1200)) for _ in range(chance.randint(0, 3)))
    name, cause = chance.choice([("oom", OOM), ("illegal", ILLEGAL), ("ecc", ECC), (None, KEY_ERROR)])
    around = [NCCL, PEER, LAUNCHER, WARNED, FRAMES[:4000] + "\n", *([OOM, LAUNCH, ILLEGAL] if name == "ecc" else [])]
    failure = [cause, *chance.choices(around, k=chance.randint(0, 6))]
    chance.shuffle(failure)
    (tmp_path / "log").write_text(log := past + "".join(failure))
    whole = job_log.from_text(log)
    assert job_log.from_file(str(tmp_path / "log")) == piped(tmp_path / "log") == whole
    by_rank = job_log.combined(job_log.from_text(past + part) for part in failure)
    assert summary(whole)[0][:1] == summary(by_rank)[0][:1] == ([name] if name else [])
    assert set(whole.all_errors) == set(by_rank.all_errors)
