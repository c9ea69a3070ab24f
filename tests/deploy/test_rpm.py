"""The RPM is built, then installed, upgraded and erased by rpm in a system that has no Python.

That system is Debian, since tests can count on no EL mirror. An empty package stands for what EL's own would provide.
"""

import os
import re
from pathlib import Path

import pytest
from deploying import NAME, attempt, contained, run
from installed import (
    CONFIG,
    ENABLED,
    ENVIRONMENT,
    assert_hooks_start_the_exporter,
    assert_it_has_what_the_manual_names,
    assert_it_runs_as_the_unit_would,
    assert_the_demos_doctor_works,
    inside,
    offline,
)

from gpu_health import __version__
from programs import ROOT, need

pytestmark = pytest.mark.heavy

SYSTEM = """
Name: system
Version: 8
Release: 1
Summary: What a minimal EL 8 provides
License: none
Provides: /bin/sh /usr/bin/logger coreutils findutils libgcc sed shadow-utils
Provides: glibc = 2.28-42.el8
%description
%files
"""


def build(archive, folder, release):
    need("rpmbuild")
    return run(ROOT / "packaging/rpm/build", folder, archive, env=os.environ | {"RPM_RELEASE": release}).strip()


def rpm(root, *arguments):
    return run(
        *contained(), "--net", need("rpm"), f"--root={root}", "--dbpath=/var/lib/rpm", *arguments, env=ENVIRONMENT
    )


def changed(archive, folder, changes):
    """The archive of another release."""
    run("tar", "-xf", archive, "-C", folder)
    (top,) = folder.iterdir()
    for pattern, change in changes.items():
        (file,) = top.glob(pattern)
        file.write_text(change(file.read_text()))
    run("tar", "-cf", folder / "changed.tar", "-C", folder, top.name)
    return folder / "changed.tar"


@pytest.fixture(scope="module")
def package(archive, tmp_path_factory):
    return build(archive, tmp_path_factory.mktemp("rpm"), "1")


@pytest.fixture(scope="module")
def next_package(archive, tmp_path_factory):
    """It has another example config, and its owner has chosen a licence and an address."""
    chosen = "License-Expression: MIT OR Apache-2.0\nProject-URL: Homepage, https://example.org/a%20b\n"
    changes = {
        "examples/config.yml": lambda text: text + "## a new setting\n",
        "runtime/lib/*/site-packages/gpu_health_exporter-*/METADATA": lambda text: (
            chosen + re.sub(r"(?m)^(License-Expression:|Project-URL:).*\n", "", text)
        ),
    }
    folder = tmp_path_factory.mktemp("rpm")
    return build(changed(archive, folder, changes), folder, "2")


@pytest.fixture
def node(bare_node, package, tmp_path):
    (tmp_path / "system.spec").write_text(SYSTEM)
    run(need("rpmbuild"), "--quiet", "-bb", f"--define=_topdir {tmp_path}/rpm", tmp_path / "system.spec")
    presets = bare_node / "etc/systemd/system-preset"
    presets.mkdir()
    (presets / "99-default-disable.preset").write_text("disable *\n")  # as EL has it
    rpm(bare_node, "--install", *tmp_path.glob("rpm/RPMS/*/*.rpm"), package)
    return bare_node


def pretend_systemd_runs(root):
    """Returns the file in which a stand-in for systemctl notes its calls."""
    (root / "run/systemd/system").mkdir(parents=True)
    (root / "usr/bin/systemctl").write_text('#!/bin/sh\necho "$@" >>/tmp/calls\n')
    return root / "tmp/calls"


def test_rpmlint_has_no_complaint(package):
    result = attempt(
        need("rpmlint"), "--rpmlintrc", ROOT / "packaging/rpm/rpmlintrc", "--ignore-unused-rpmlintrc", package
    )
    assert "0 errors, 0 warnings" in result.stdout, result.stdout


def test_it_asks_for_nothing_that_el_8s_rpm_lacks_and_offers_none_of_its_libraries(package):
    assert Path(package).name == f"{NAME}-{__version__}-1.{os.uname().machine}.rpm"
    features = set(re.findall(r"rpmlib\((\w+)\)", run("rpm", "-qp", "--requires", package)))
    assert features == {"CompressedFileNames", "FileDigests", "PayloadFilesHavePrefix"}
    assert all(NAME in line for line in run("rpm", "-qp", "--provides", package).splitlines())


def test_it_states_the_licence_and_address_of_the_wheel(next_package):
    stated = run("rpm", "-qp", "--queryformat=%{LICENSE}|%{URL}", next_package)
    assert stated == "MIT OR Apache-2.0|https://example.org/a%20b"


def test_it_installs_whole_and_works(node, tmp_path):
    assert not (node / ENABLED).is_symlink()
    assert __version__ in offline(node, "env", "-i", "PATH=/sbin:/bin:/usr/sbin:/usr/bin", NAME, "--version")  # sudo's
    offline(node, "systemd-analyze", "verify", "--recursive-errors=no", "--man=no", f"{NAME}.service")
    assert_the_demos_doctor_works(*inside(node), NAME)
    assert_hooks_start_the_exporter(node, f"/usr/share/{NAME}/slurm")
    assert_it_runs_as_the_unit_would(node, tmp_path / "log")
    assert_it_has_what_the_manual_names(node / "usr/share" / NAME)
    assert rpm(node, "--verify", NAME) == ""
    assert (node / f"usr/share/licenses/{NAME}/python/LICENSE").is_file()
    completion = f". /usr/share/bash-completion/completions/{NAME}; complete -p {NAME}"
    assert NAME in offline(node, "bash", "-ec", completion)


def test_an_upgrade_keeps_the_admins_choices_and_a_removal_leaves_only_them(node, next_package):
    (node / CONFIG).write_text("expect: {gpus: 8}\n")
    offline(node, "systemctl", "enable", NAME)
    rpm(node, "--upgrade", next_package)
    assert rpm(node, "--query", NAME).startswith(f"{NAME}-{__version__}-2.")
    assert (node / CONFIG).read_text() == "expect: {gpus: 8}\n"
    assert (node / ENABLED).is_symlink()
    assert_the_demos_doctor_works(*inside(node), NAME)

    (node / f"{CONFIG}.rpmnew").unlink()
    rpm(node, "--erase", NAME)
    assert offline(node, "find", "/", "-xdev", "-path", "*gpu?health*").split() == [
        f"/etc/{NAME}",
        f"/{CONFIG}.rpmsave",
    ]


def test_an_upgrade_restarts_a_running_service_and_a_removal_stops_it(node, next_package):
    calls = pretend_systemd_runs(node)
    rpm(node, "--upgrade", next_package)
    assert calls.read_text().splitlines() == ["daemon-reload", "daemon-reload", f"try-restart {NAME}.service"]
    calls.unlink()
    rpm(node, "--erase", NAME)
    unit = f"{NAME}.service"
    assert calls.read_text().splitlines() == [f"--no-reload disable {unit}", f"stop {unit}", "daemon-reload"]
