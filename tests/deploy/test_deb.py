"""The package is built, then installed, run and purged in a clean system that has no network."""

import re
import shutil

import pytest
from deploying import NAME, attempt, run
from installed import (
    CONFIG,
    ENABLED,
    assert_hooks_start_the_exporter,
    assert_it_runs_as_the_unit_would,
    assert_the_demos_doctor_works,
    inside,
    offline,
)

from gpu_health import __version__
from programs import ROOT, need

SYSTEMCTL = f"""#!/bin/sh
[ -e /usr/bin/{NAME} ] && files=new || files=old
echo "$files files: $*" >>/tmp/calls
echo enabled
"""


def install(root):
    offline(root, "sh", "-c", "dpkg --install /tmp/package.deb </dev/null")


@pytest.fixture(scope="module")
def package(debian, tmp_path_factory):
    return run(ROOT / "packaging/deb/build", tmp_path_factory.mktemp("dist")).strip()


@pytest.fixture
def node(debian, package, tmp_path):
    root = tmp_path / "root"
    run("cp", "-a", debian, root)
    shutil.copy(package, root / "tmp/package.deb")
    install(root)
    yield root
    shutil.rmtree(root)


@pytest.mark.heavy
def test_it_installs_whole_and_enabled(node):
    assert __version__ in offline(node, NAME, "--version")
    assert offline(node, "dpkg", "--verify", NAME) == ""
    assert (node / ENABLED).is_symlink()
    unit = f"/lib/systemd/system/{NAME}.service"
    result = attempt(need("systemd-analyze"), "verify", "--recursive-errors=no", f"--root={node}", unit)
    assert (result.returncode, result.stderr) == (0, "")
    assert (node / "usr/share/doc" / NAME / "docs/deployment.md").is_file()
    assert "doctor" in (node / "usr/share/bash-completion/completions" / NAME).read_text()
    assert "#compdef" in (node / f"usr/share/zsh/vendor-completions/_{NAME}").read_text()


@pytest.mark.heavy
def test_its_slurm_hooks_start_the_packaged_exporter(node):
    assert_hooks_start_the_exporter(node, f"/usr/share/{NAME}/slurm")


@pytest.mark.heavy
def test_it_and_its_children_ignore_a_jobs_python_variables(node):
    (node / "tmp/gpu_health.py").write_text("raise SystemExit('shadowed')")
    assert_the_demos_doctor_works(*inside(node), "env", "PYTHONPATH=/tmp", "PYTHONHOME=/tmp", NAME)


@pytest.mark.heavy
def test_it_runs_as_the_unit_would_and_a_purge_leaves_nothing(node, tmp_path):
    assert_it_runs_as_the_unit_would(node, tmp_path / "log")
    offline(node, "dpkg", "--purge", NAME)
    assert offline(node, "find", "/", "-xdev", "-name", "*gpu?health*") == ""


@pytest.mark.heavy
@pytest.mark.parametrize("settings", ["# as shipped\n", "expect: {gpus: 8}\n"], ids=["as-shipped", "edited"])
def test_an_upgrade_from_0_1_0_stops_that_first_and_keeps_the_settings_unasked(node, settings):
    """That release's settings were a conffile, with other comments than today's."""
    old = {
        "DEBIAN/control": f"Package: {NAME}\nVersion: 0.1.0\nArchitecture: all\nMaintainer: none\nDescription: old\n",
        "DEBIAN/conffiles": f"/{CONFIG}\n",
        CONFIG: "# as shipped\n",
    }
    for name, text in old.items():
        (file := node / "tmp/old" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    offline(node, "sh", "-ec", f"dpkg --purge {NAME}; dpkg-deb --build /tmp/old; dpkg --install /tmp/old.deb")
    (node / CONFIG).write_text(settings)
    (node / "run/systemd/system").mkdir(parents=True)
    (node / "usr/bin/systemctl").write_text(SYSTEMCTL)
    (node / "usr/bin/systemctl").chmod(0o755)
    install(node)
    assert (node / CONFIG).read_text() == settings
    calls = re.findall(r"(old|new) files: .*\b(stop|restart)\b", (node / "tmp/calls").read_text())
    assert calls == [("old", "stop"), ("new", "restart")]


@pytest.mark.heavy
def test_an_upgrade_keeps_the_admins_choices(node):
    (node / CONFIG).write_text("expect: {gpus: 8}\n")
    (node / ENABLED).unlink()
    install(node)
    assert (node / CONFIG).read_text() == "expect: {gpus: 8}\n"
    assert not (node / ENABLED).is_symlink()
