"""The upsets that use the state folder or its socket, such as probes on demand, pauses, and removing the folder."""

import contextlib
import json
import shutil
import signal
import socket
import time

from gpu_health.model.facts import Claim
from gpu_health.state import pauses, socket_client
from gpu_health.state.folder import StateFolder
from gpu_health.state.socket_client import Probe
from tests.support import processes
from tools.bench.soak.page import Violation
from tools.bench.soak.stage import FLAGS, Stage

_TIME_FOR_A_PROBE = 2.0


def _folder(stage: Stage) -> StateFolder:
    folder = StateFolder(stage.node.folder / "state")
    stage.wait((folder.path / "control.sock").exists, "the daemon to listen for commands")
    return folder


def _request(addresses: list[str], claim: Claim) -> Probe:
    return {"do": "probe", "gpus": addresses, "claim": claim, "deadline": time.monotonic() + _TIME_FOR_A_PROBE}


def _free_slot(stage: Stage) -> int | None:
    """Returns a GPU that has no fault now and had none a moment ago, or None."""
    banned = {ban.slot for ban in stage.truth.bans if ban.until > time.monotonic()}
    free = [slot for slot, name in enumerate(stage.addresses) if name not in stage.truth.touched and slot not in banned]
    return stage.random.choice(free) if free else None


def probe_every_gpu(stage: Stage) -> None:
    """Asks for a probe of every GPU. The request reserves no GPU, so every ban on contexts still applies."""
    with stage.probing_on_demand():
        answer = socket_client.ask_to_probe(_folder(stage), _request([], "none"))
    if answer and answer["held_by"]:
        raise Violation(f"a probe on demand left pid {answer['held_by']} with a context")


def start_a_job(stage: Stage) -> str | None:
    """Does what Slurm's Prolog does: pauses the probes of one GPU, and asks for a reserved probe of that GPU."""
    if (slot := _free_slot(stage)) is None:
        return "(no free GPU to start a job on)"
    folder, address = _folder(stage), stage.addresses[slot]
    pause = pauses.add(folder, probes_only=True, seconds=3600, while_alive=False, gpus=[address])
    socket_client.ask(folder, {"do": "heed_pauses"})
    with stage.probing_on_demand():
        answer = socket_client.ask_to_probe(folder, _request([address], "reserved"))
    contexts = stage.node.journal("context", gpu=slot)
    if answer and "failed" in answer["outcomes"].values():
        raise Violation(f"a reserved probe failed on the healthy GPU {slot}")
    if answer and any(processes.alive(context["pid"]) for context in contexts[-2:]):
        raise Violation(f"a context on GPU {slot} still existed after the reserved probe")
    time.sleep(1)
    if answer and len(stage.node.journal("context", gpu=slot)) != len(contexts):
        raise Violation(f"a probe made a context on GPU {slot} while its probes were paused")
    pause.unlink()
    return None


def hang_up_on_a_probe(stage: Stage) -> None:
    """Asks for a probe, and closes the connection without reading the answer."""
    with stage.probing_on_demand(), socket.socket(socket.AF_UNIX) as caller, _folder(stage).socket_path() as path:
        with contextlib.suppress(ConnectionError):  # The socket may belong to a daemon that was killed a moment ago.
            caller.connect(path)
            caller.sendall(json.dumps(_request([], "none")).encode() + b"\n")
        time.sleep(stage.random.random() / 2)


def remove_the_state_folder(stage: Stage) -> None:
    stage.truth.xid_faults.clear()  # The new history gets the Xid counts, but not the earlier faults.
    folder = _folder(stage)
    removed = folder.path.rename(folder.path.with_name("removed"))
    shutil.rmtree(removed, ignore_errors=True)
    stage.wait(lambda: folder.state_file.exists() and folder.has_daemon(), "the daemon to make the state folder again")


def stop_and_continue(stage: Stage) -> None:
    """Stops the daemon with SIGSTOP for longer than any of its timeouts, and then lets it continue."""
    with stage.connecting:
        stage.daemon.process.send_signal(signal.SIGSTOP)
        time.sleep(FLAGS["probe.timeout"] + 1)
        stage.daemon.process.send_signal(signal.SIGCONT)
