"""Replays a recorded scene under the real daemon."""

import json
import sys

from rig import Exporter, becomes
from tools.realcard.status import essentials

PROGRAM = (sys.executable, "-m", "tools.realcard.replay")


def assert_replays(recording, name, folder):
    """The verdicts and readings are the recorded ones. A later version may have more readings."""
    scene = json.loads(recording.read_text())["scenes"][name]
    flags = ["--poll.interval=500ms"]
    if ["hang"] in scene["answers"].values():
        flags += ["--poll.timeout=3s", "--probe.timeout=3s"]
    exporter = Exporter([*PROGRAM, str(recording), name, *flags], folder / "replay.log", {"TMPDIR": str(folder)})

    def differences():
        replayed = essentials(exporter.status())
        pairs = {key: (value, replayed.get(key)) for key, value in scene["expected"].items()}
        return {key: f"recorded {then}, replayed {now}" for key, (then, now) in pairs.items() if then != now}

    try:
        exporter.wait_for_port()
        becomes(differences, {})
    finally:
        exporter.destroy()
    assert "Traceback" not in exporter.log.read_text()
