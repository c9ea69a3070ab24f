"""`pause`, `resume` and `clear` where the state folder can't be written."""

import contextlib
import errno
import itertools
import os
import resource
import shutil
import subprocess

import pytest

from gpu_health.model.facts import Pause
from gpu_health.state import pauses, socket_client
from gpu_health.state.folder import StateFolder
from rig import becomes, environment


@contextlib.contextmanager
def no_file_may_grow():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def folder(node):
    node.state.mkdir()
    yield (made := StateFolder(node.state))
    for spare in made.spares():
        shutil.rmtree(spare)


@pytest.fixture
def small_disk(node, folder):
    """The state folder, on a file system of its own."""
    mount = ["mount", "-t", "tmpfs", "-o", "size=2m,nr_inodes=40,mode=755", "small", folder.path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("no file system can be mounted here")
    yield folder.path
    subprocess.run(["umount", "--lazy", folder.path], check=True)


def use_every_block(path):
    with contextlib.suppress(OSError):
        (path / "filler").write_bytes(bytes(2**22))


def use_every_inode(path):
    with contextlib.suppress(OSError):
        for number in itertools.count():
            (path / f"filler-{number}").touch()


def make_read_only(path):
    subprocess.run(["mount", "--bind", "-o", "ro", path, path], check=True)


def refuse_changes(monkeypatch, folder, code):
    """Makes this process fail to create or remove a file in the state folder."""
    real_open, real_unlink = os.open, type(folder.path).unlink

    def refuse(path):
        if os.path.dirname(path) == str(folder.path):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "open", lambda path, flags, *rest: (
        flags & os.O_CREAT and refuse(path)) or real_open(path, flags, *rest))  # fmt: skip
    if code == errno.EROFS:
        monkeypatch.setattr(type(folder.path), "unlink", lambda path, **how: refuse(path) or real_unlink(path, **how))


@pytest.mark.parametrize(
    ("gpus", "read"),
    [((), ()), (("0", "/dev/nvidia3", "0000:1a:00.0"),) * 2, ((f"GPU-{'a' * 36}",) * 8, ())],
)
def test_a_pause_needs_no_byte_of_the_disk(folder, gpus, read):
    with no_file_may_grow():
        pauses.add(folder, True, None, True, gpus)
    assert (pauses.current(folder), folder.spares()) == ((Pause(True, None, read),), [])
    assert (pauses.end_all(folder), os.listdir(folder.path)) == (1, [])


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO])
def test_a_pause_needs_no_file_in_the_state_folder(folder, monkeypatch, code):
    pauses.add(folder, True, 600, False)
    refuse_changes(monkeypatch, folder, code)
    with no_file_may_grow():
        pauses.add(folder, False, 600, False)
        assert [pause.probes_only for pause in pauses.current(StateFolder(folder.path))] == [True, False]
        assert (pauses.end_all(folder), pauses.current(folder)) == (2, ())


def test_a_spare_folder_that_others_can_write_to_counts_for_nothing(folder, monkeypatch):
    refuse_changes(monkeypatch, folder, errno.ENOSPC)
    spare = pauses.add(folder, False, 600, False).parent
    spare.chmod(0o777)
    seen = pauses.current(folder)
    spare.chmod(0o755)
    assert seen == ()


@pytest.mark.slow
def test_the_daemon_obeys_a_spare_pause_and_refuses_one_that_it_cannot_see(node, folder, monkeypatch):
    exporter = node.start()
    assert "container" in socket_client.ask(folder, {"do": "heed_pauses", "spare": "/run/elsewhere"})["error"]
    refuse_changes(monkeypatch, folder, errno.ENOSPC)
    spare = pauses.add(folder, False, 600, False).parent
    assert socket_client.ask(folder, {"do": "heed_pauses", "spare": str(spare)}) == {"held_by": []}
    assert (node.driver_users(), node.command("resume").stdout) == (set(), "Ended 1 pause.\n")
    becomes(exporter.verdicts, ["ready"] * 2)


def reset_and_get_killed(node, exporter, **options):
    command = [*node.program, "pause", *node.paths(), "--", "sh", "-c", "echo begun; exec cat"]
    with subprocess.Popen(command, env=environment(), stdin=-1, stdout=-1, **options) as pause:
        assert (pause.stdout.readline(), node.driver_users()) == (b"begun\n", set())
        assert node.command("doctor", "--no-python").returncode == 3
        pause.kill()
        becomes(exporter.node_reasons, set())


@pytest.mark.slow
def test_the_reset_runs_under_a_limit_on_file_size(node):
    reset_and_get_killed(node, node.start(), preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)))


@pytest.mark.slow
def test_the_reset_runs_if_its_log_is_on_the_full_disk(node):
    with open("/dev/full", "w") as full:
        command = [*node.program, "pause", *node.paths(), "--", "echo", "reset"]
        done = subprocess.run(command, env=environment(), stdout=subprocess.PIPE, stderr=full)
    assert (done.returncode, done.stdout) == (0, b"reset\n")


@pytest.mark.slow
@pytest.mark.parametrize("spoil", [use_every_block, use_every_inode, make_read_only])
def test_the_printed_fix_works_on_a_real_disk(node, small_disk, spoil):
    node.log(node.xid_line(0, 95))
    exporter = node.start()
    spoil(small_disk)
    try:
        reset_and_get_killed(node, exporter)
        assert (node.command("pause", "--for=1h").returncode, node.driver_users()) == (0, set())
        assert node.command("resume").stdout == "Ended 1 pause.\n"
        assert node.command("clear", "--gpus=0").returncode == 0
        becomes(exporter.verdicts, ["ready"] * 2)
    finally:
        if spoil is make_read_only:
            subprocess.run(["umount", "--lazy", small_disk], check=True)
