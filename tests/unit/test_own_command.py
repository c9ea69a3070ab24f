"""How the fixes name the exporter, where sudo may not find it."""

import pytest

from gpu_health.monitor import observer
from gpu_health.state.folder import StateFolder

NAME = "gpu-health-exporter"


def someone_elses():
    raise PermissionError


@pytest.mark.parametrize(
    ("is_installed", "for_a_job", "has_daemon", "expected"),
    [
        (True, False, lambda: False, NAME),
        (True, True, lambda: False, NAME),
        (False, False, lambda: False, f"'/my tools/{NAME}'"),
        (False, True, lambda: True, f"'/my tools/{NAME}'"),
        (False, True, someone_elses, NAME),
        (False, True, lambda: False, ""),
    ],
)
def test_root_gets_a_command_that_it_finds_but_no_jobs_copy(
    tmp_path, monkeypatch, is_installed, for_a_job, has_daemon, expected
):
    monkeypatch.setattr("sys.argv", [f"/my tools/{NAME}"])
    monkeypatch.setattr(observer, "_SUDOS_PATH", str(tmp_path))
    monkeypatch.setattr(folder := StateFolder(tmp_path), "has_daemon", has_daemon)
    if is_installed:
        (tmp_path / NAME).touch(0o755)
    assert observer.own_command(folder, for_a_job) == expected
