"""`doctor --error` and `--log`, on text as people really save it."""

import gzip
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_health.common.errors import BadSetting
from gpu_health.doctor import job_log
from gpu_health.doctor.known_errors import KNOWN_ERRORS

LOG = "époque 3\n[rank1]: RuntimeError: CUDA error: invalid device ordinal\n"
ORDINAL = "invalid device ordinal"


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
    found = job_log.find_errors(f"step 1\n{line}\n12:00 done\n".encode(encoding))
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


def test_a_huge_log_is_read_at_both_ends_and_skimmed_between(tmp_path, monkeypatch):
    monkeypatch.setattr(job_log, "EACH_END", 2**20)
    monkeypatch.setattr(job_log, "SKIM_TIMEOUT", 1)
    with open(tmp_path / "log", "wb") as file:
        file.write(b"CUDA out of memory")
        file.seek(2**20 + 5)
        file.write(b"CUDA error: unspecified launch failure")
        file.seek(2**34)
        file.write(LOG.encode())
    found = job_log.from_file(str(tmp_path / "log"))
    assert (names(found), "first and the last 1 MiB" in found.gaps[0]) == (
        ["out of memory", "unspecified launch failure", ORDINAL],
        True,
    )


def test_a_stream_that_never_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(job_log, "STREAM_TIMEOUT", 0.2)
    os.mkfifo(tmp_path / "pipe")
    for path in (str(tmp_path / "pipe"), "/dev/zero"):
        assert "only the text that arrived within 200ms" in job_log.from_file(path).gaps[0]


@pytest.mark.parametrize(("name", "words"), [("absent", "No such file"), (".", "directory"), ("log.gz", "compressed")])
def test_what_cannot_be_read(tmp_path, name, words):
    (tmp_path / "log.gz").write_bytes(gzip.compress(LOG.encode()))
    with pytest.raises(BadSetting, match=words):
        job_log.from_file(str(tmp_path / name))


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.binary(max_size=40), st.binary(max_size=40))
def test_no_bytes_around_an_error_hide_it(before, after):
    assert ORDINAL in [error.name for error in job_log.find_errors(before + b"\n" + LOG.encode() + after)]
