"""Our own trouble is never a GPU's, and is never swallowed: bugs, a stopped daemon, and libraries that change."""

import asyncio
import contextlib
import os
import signal
import time
from unittest.mock import Mock

import pytest

from gpu_health.sources.child import malformed_messages
from gpu_health.sources.cuda import Probe, pinned_environment
from gpu_health.sources.nvml import NvmlSupervisor
from processes import family
from rig import JOB, PATIENCE, becomes, soon


async def until(holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.02)


def with_worker(node, scenario, entry=None, **environment):
    """Runs `scenario(nvml, listener)` once both GPUs have answered."""

    async def run():
        launcher, listener = node.launcher(), Mock()
        if entry:
            variables = {**launcher.environment, **environment}
            launcher = launcher._replace(worker=f"broken_children:{entry}", environment=variables)
        nvml = NvmlSupervisor(launcher, 0.1, 20, listener)
        task = asyncio.create_task(nvml.run())
        try:
            await until(lambda: len({call.args[0] for call in listener.polled.call_args_list}) == 2)
            done, _ = await asyncio.wait(
                [task, asyncio.create_task(scenario(nvml, listener))], return_when=asyncio.FIRST_COMPLETED
            )
            done.pop().result()
        finally:
            task.cancel()
            await asyncio.gather(*(child.ended() for child in nvml.children))

    asyncio.run(run())


def probed(node, entry=None, timeout=PATIENCE):
    async def run():
        launcher = node.launcher()._replace(probe=f"broken_children:{entry}") if entry else node.launcher()
        probe = Probe(launcher, pinned_environment(node.gpus[0]["uuid"]), timeout)
        try:
            if await probe.list_devices():
                await probe.exercise(0)
        finally:
            await probe.child.ended()
        return probe

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("where", "problems"),
    [
        ("poll", lambda nvml: [trouble.detail for trouble in nvml.troubles.values()]),
        ("slow", lambda nvml: [trouble.detail for trouble in nvml.troubles.values()]),
        ("events", lambda nvml: [] if nvml.events and nvml.events.up else ["slip"]),
        ("node", lambda nvml: [nvml.driver.trouble.detail] if nvml.driver.trouble else []),
    ],
    ids=["poll", "slow", "events", "node"],
)
def test_bug_in_a_thread_of_the_worker_shows_and_ends_nothing(node, caplog, where, problems):
    async def scenario(nvml, listener):
        await until(lambda: not problems(nvml))
        (node.folder / "broken").touch()
        await until(lambda: problems(nvml) and caplog.records)
        assert all("slip" in problem for problem in problems(nvml))
        assert "KeyError('slip') in gpu_health.children.nvml." in caplog.records[0].error
        (node.folder / "broken").unlink()
        await until(lambda: not problems(nvml))
        assert await nvml.poll_now(0)

    with_worker(node, scenario, "worker_with_bug", WHERE=where)


def test_gpu_whose_polls_are_malformed_is_in_trouble(node):
    async def scenario(nvml, listener):
        before = malformed_messages()
        (node.folder / "broken").touch()
        await until(lambda: len(nvml.troubles) == 2)
        assert malformed_messages() >= before + 2
        assert not await nvml.poll_now(0)
        (node.folder / "broken").unlink()
        await until(lambda: not nvml.troubles)

    with_worker(node, scenario, "worker_with_malformed_polls")


def test_what_the_listener_raises_ends_the_source(node):
    async def scenario(nvml, listener):
        listener.polled.side_effect = KeyError("slip")
        await asyncio.sleep(PATIENCE)

    with pytest.raises(KeyError, match="slip"):
        with_worker(node, scenario)


def test_what_a_probes_handler_raises_ends_its_step(node, monkeypatch):
    monkeypatch.setattr("gpu_health.sources.cuda.CudaDevice", Mock(side_effect=KeyError("slip")))
    with pytest.raises(KeyError, match="slip"):
        probed(node)


@pytest.mark.parametrize(
    ("entry", "detail"),
    [
        ("no_such_entry", "exit status 1: ImportError"),
        ("probe_that_starts_slowly", "did not start in time"),
        ("probe_that_aborts_at_once", "signal 6"),
        ("probe_without_memory", "MemoryError() in gpu_health.children.probe.main"),
        ("probe_with_bug_in_its_error_handling", "exit status 1: KeyError"),
        ("probe_with_malformed_answer", "malformed"),
    ],
)
def test_probe_that_fails_by_itself_is_not_started(node, entry, detail):
    failure = probed(node, entry, timeout=0.3 if "slowly" in entry else PATIENCE).failure
    assert (failure.phase, failure.error) == ("init", "not_started")
    assert detail in failure.detail


def test_crash_in_the_driver_is_still_the_gpus(node):
    node.fail(0, cuCtxCreate="crash")
    failure = probed(node).failure
    assert (failure.phase, failure.error) == ("context", "crash")


@pytest.mark.parametrize("upgrade", ["deleted", "replaced", "relinked"])
def test_worker_is_restarted_when_its_library_changes(node, upgrade):
    link, old, new = (node.folder / f"libnvidia-ml.so.{version}" for version in ("1", "570.1", "580.2"))
    old.write_text("old")
    link.symlink_to(old.name)

    async def scenario(nvml, listener):
        polls = listener.polled.call_count
        await until(lambda: listener.polled.call_count > polls + 6)
        assert nvml.starts == 1
        node.fail(None, nvmlInitWithFlags=18)
        new.write_text("new")
        if upgrade == "replaced":
            new.replace(old)
        else:
            (node.folder / "draft").symlink_to(new.name)
            (node.folder / "draft").replace(link)
        if upgrade == "deleted":
            old.unlink()
        await until(lambda: nvml.driver.trouble)
        assert nvml.driver.trouble.code == 18
        assert nvml.driver.library_version == ("570.1" if upgrade == "replaced" else "580.2")

    with_worker(node, scenario, "worker_with_library_file")


def test_xid_that_waited_in_the_queue_says_since_when(node):
    async def scenario(nvml, listener):
        await until(lambda: nvml.events and nvml.events.up)
        node.fail(None, nvmlEventSetWait="hang")
        await until(lambda: node.journal("hang"))
        happened = time.monotonic()
        node.xid_event(0, 13)
        await asyncio.sleep(3)
        node.fail(None, nvmlEventSetWait=None)
        await until(lambda: listener.heard_xid.called)
        address, xid, earliest = listener.heard_xid.call_args.args
        assert (address, xid) == (node.gpus[0]["address"], 13)
        assert earliest <= happened

    with_worker(node, scenario)


@pytest.mark.slow
@pytest.mark.parametrize("with_children", [False, True])
def test_time_for_which_the_daemon_was_stopped_is_not_the_drivers(make_node, with_children):
    node = make_node(1)
    exporter = node.start("--poll.timeout=3s", "--probe.timeout=3s", "--probe.interval=100ms")
    soon(lambda: exporter.value("gpu_probe_success"))
    node.fail(0, nvmlDeviceGetPcieThroughput="hang", cuLaunchKernel="hang")
    soon(lambda: len({entry["call"] for entry in node.journal("hang")}) == 2)
    stopped = family(exporter.process.pid) if with_children else [exporter.process.pid]
    for pid in stopped:
        os.kill(pid, signal.SIGSTOP)
    node.repair(0)
    time.sleep(5)
    for pid in stopped:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
    attempts = exporter.value("gpu_probe_attempts_total")
    soon(lambda: exporter.value("gpu_probe_attempts_total") > attempts + 1)
    becomes(exporter.verdicts, ["ready"])
    assert exporter.value("gpu_probe_failures_total") == 0
    assert exporter.value("gpu_exporter_worker_starts_total") == 1
    assert "driver_hung" not in exporter.log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("call", ["nvmlDeviceGetMigMode", "nvmlDeviceGetMaxMigDeviceCount"])
def test_no_permission_to_read_mig_does_not_pass_for_none(node, call):
    node.set(0, mig=True, instances=2, faults={call: 4})
    exporter = node.start()
    soon(lambda: exporter.value("gpu_probe_success", gpu=1))
    assert exporter.verdicts() == ["unknown query_failed", "ready"]
    assert (exporter.value("gpu_mig_enabled", gpu=0), node.journal("context", gpu=0)) == (None, [])


def test_malformed_messages_are_counted_in_the_metrics_and_junk_spoils_nothing(node):
    exporter = node.start()
    assert exporter.value("gpu_exporter_malformed_messages_total") == 0
    node.fail(0, nvmlDeviceGetComputeMode="babble")
    soon(lambda: exporter.value("gpu_exporter_malformed_messages_total"))
    assert exporter.verdicts() == ["ready"] * 2


def test_worker_that_loses_a_thread_is_replaced(node):
    async def scenario(nvml, listener):
        (node.folder / "broken").touch()
        await until(lambda: nvml.starts > 1)

    with_worker(node, scenario, "worker_with_bug", WHERE="pool")


def test_daemon_with_no_thread_to_spare_goes_on(node):
    no_threads = "import runpy, threading; threading.stack_size(2**46)\n"
    no_threads += "runpy.run_module('gpu_health.simulator', run_name='__main__')"
    node.program = [node.program[0], "-c", no_threads, str(node.folder)]
    node.run(1, JOB, 100)
    exporter = node.start("--owners.names")
    node.xid(0, 79)
    becomes(exporter.verdicts, ["unavailable gpu_lost", "ready"])
    becomes(lambda: exporter.value("gpu_exporter_source_up", source="state"), 0)
