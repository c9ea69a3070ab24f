"""Host lists, the decoding of text, and locks."""

import contextlib
import os
import socket
import ssl
import subprocess
import zlib

import pytest
import trustme

from gpu_health.client.remote import read_login
from gpu_health.common import host_list, locks
from gpu_health.common.errors import CannotTell
from gpu_health.common.files import decode_text
from gpu_health.web import tls
from gpu_health.web.config import Tls
from programs import need


@pytest.mark.parametrize(
    "text", ["r[1-2]n[08-10],x", "n[8-010]", "n[01,1,001]", "a,,b c", "n[3-1]", "n[1,3-1]", "n[]", "n[1,]", "n[a-b]"]
)
def test_a_host_list_has_the_names_that_slurm_gives_it_or_is_refused_by_both(text, tmp_path):
    (conf := tmp_path / "slurm.conf").write_text("ClusterName=test\nSlurmctldHost=localhost\n")
    command = [need("scontrol"), "show", "hostnames", text]
    slurm = subprocess.run(command, env={"SLURM_CONF": str(conf)}, capture_output=True, text=True)
    if "Invalid hostlist" in slurm.stderr:
        with pytest.raises(ValueError, match="expected rising numbers"):
            list(host_list.expand(text))
        with pytest.raises(ValueError, match="expected rising numbers"):
            host_list.contains(text, "n2")
    else:
        assert list(host_list.expand(text)) == slurm.stdout.split()
        assert all(host_list.contains(text, name) for name in slurm.stdout.split())


def test_membership_heeds_zeros_and_expands_no_entry_that_begins_otherwise():
    assert not host_list.contains("n[01-09]", "n7")
    assert host_list.contains("cpu[1-999999999999],n[1-65536]", "n65536")
    with pytest.raises(ValueError, match="limit of 65536"):
        host_list.contains("n[0-65536]", "n1")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf_8_is_decoded_with_or_without_a_bom(encoding):
    assert decode_text("caf\xe9\r\n".encode(encoding)) == "caf\xe9\r\n"


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("utf-16-le", 1), ("utf-32", 1), ("latin-1", 2)])
def test_another_encoding_is_refused_with_its_line(encoding, line):
    with pytest.raises(ValueError, match=f"^line {line}: it is not UTF-8 .* save the file as UTF-8$"):
        decode_text("a\r\n\xe9\r\n".encode(encoding))


def test_a_login_file_is_utf_8(tmp_path):
    (file := tmp_path / "login").write_text("me:caf\xe9\r\n", encoding="utf-8-sig")
    assert read_login(str(file)) == "me:caf\xe9".encode()
    file.write_text("me:secret\r\n", encoding="utf-16")
    with pytest.raises(CannotTell, match="save the file as UTF-8"):
        read_login(str(file))


@pytest.mark.parametrize("start", [b"\xef\xbb\xbf", b"friendlyName: caf\xe9\r\n"])
def test_a_pem_file_may_have_a_bom_or_a_remark_in_any_encoding(tmp_path, start):
    authority = trustme.CA()
    (tmp_path / "ca").write_bytes(start + authority.cert_pem.bytes().replace(b"\n", b"\r\n"))
    (tmp_path / "own").write_bytes(start + authority.issue_cert("localhost").private_key_and_cert_chain_pem.bytes())
    config = Tls(cert_file="own", key_file="own", client_ca_file="ca", client_auth_type="RequireAndVerifyClientCert")
    context = tls.context(config, tmp_path / "web.yml")
    assert (context.verify_mode, len(context.get_ca_certs())) == (ssl.CERT_REQUIRED, 1)


@pytest.mark.parametrize(
    ("first", "second", "is_taken"), [(True, True, True), (True, False, False), (False, True, False)]
)
def test_only_shared_file_locks_go_together_and_closing_releases_one(tmp_path, first, second, is_taken):
    one, other = locks.open_lock_file(tmp_path / "lock"), locks.open_lock_file(tmp_path / "lock")
    assert locks.wait_for_file_lock(one, 0, shared=first)
    assert locks.wait_for_file_lock(other, 0, shared=second) == is_taken
    os.close(one)
    assert locks.wait_for_file_lock(other, 0, shared=second)
    os.close(other)


def test_a_device_lock_keeps_its_name_and_ends_with_its_holder(tmp_path):
    with contextlib.ExitStack() as held, socket.socket(socket.AF_UNIX) as rival:
        assert locks.try_device_lock(held, "gpu-health", tmp_path, "GPU-a")
        assert not locks.try_device_lock(held, "gpu-health", tmp_path, "GPU-a")
        assert locks.try_device_lock(held, "gpu-health", tmp_path, "GPU-b")
        assert locks.try_device_lock(held, "gpu-qualify", tmp_path, "GPU-a")
        with pytest.raises(OSError, match="in use"):
            rival.bind(f"\0gpu-health-{zlib.crc32(bytes(tmp_path)):x}-GPU-a")
    with contextlib.ExitStack() as held:
        assert locks.try_device_lock(held, "gpu-health", tmp_path, "GPU-a")
