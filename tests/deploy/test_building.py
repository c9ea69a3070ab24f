"""What the builds start from: the locks, the one version, the choice of Python, and the CI workflow."""

import email
import os
import re
import runpy
import shutil
import sys

import pytest
import yaml
from deploying import NAME, attempt, contained, run
from packaging.requirements import Requirement

from gpu_health import __version__
from programs import ROOT, need

STAMP = runpy.run_path(str(ROOT / "packaging/stamp.py"))
PYPROJECT = STAMP["tomllib"].loads((ROOT / "pyproject.toml").read_text())
PROJECT, LOCKS = PYPROJECT["project"], ROOT / "packaging/locks"
EXTRAS = PROJECT["optional-dependencies"]
WANTED = {
    "build": PYPROJECT["build-system"]["requires"],
    "runtime": PROJECT["dependencies"],
    "image": PROJECT["dependencies"] + EXTRAS["controller"] + EXTRAS["kubernetes"],
}


def for_python(lines, minor):
    system = {"python_version": f"3.{minor}", "python_full_version": f"3.{minor}.0", "sys_platform": "linux"}
    requirements = (each for each in map(Requirement, lines) if not each.marker or each.marker.evaluate(system))
    return {each.name.lower().replace("_", "-"): each.specifier for each in requirements}


def locked(name, minor):
    lines = [line for line in (LOCKS / f"{name}.txt").read_text().replace("\\\n", "").splitlines() if line[0] != "#"]
    assert all("--hash=sha256:" in line for line in lines)
    pins = for_python([line.partition("--hash")[0] for line in lines], minor)
    return {name: str(pin).removeprefix("==") for name, pin in pins.items()}


@pytest.mark.parametrize("name", WANTED)
def test_the_lock_satisfies_pyproject(name):
    for minor in range(10, 15):
        pins, wanted = locked(name, minor), for_python(WANTED[name], minor)
        assert [each for each in wanted if each not in pins or pins[each] not in wanted[each]] == [], "run make lock"


def test_the_image_and_the_packages_have_the_same_libraries():
    assert locked("runtime", 13).items() <= locked("image", 13).items()


def test_every_conda_package_is_locked_by_hash():
    _, *lines = (LOCKS / "conda-x86_64.txt").read_text().splitlines()
    assert [line for line in lines if not re.fullmatch(r"[\w-]+=[\w.]+=\w+\[sha256=[0-9a-f]{64}\]", line)] == []
    (python,) = [line.split("=")[1] for line in lines if line.startswith("python=")]
    assert python in Requirement(f"python{PROJECT['requires-python']}").specifier


@pytest.fixture
def clone(tmp_path):
    """What a wheel and the stamps are made from."""
    for folder in ("docs", "exporter", "helm", "packaging"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("Dockerfile", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / file, tmp_path)
    return tmp_path


def choose_licence_and_address(clone):
    """As the comment in pyproject.toml says to."""
    text = (clone / "pyproject.toml").read_text()
    text = re.sub(r"(?m)^(# )?license = .*", 'license = "MIT OR Apache-2.0"', text)
    text = re.sub(r"(?m)^(# )?urls.Homepage = .*", 'urls.Homepage = "https://example.org/gpu"', text)
    (clone / "pyproject.toml").write_text(text)


def test_the_version_is_the_same_everywhere():
    assert re.fullmatch(r"\d+\.\d+\.\d+", __version__), "Helm, rpm, dpkg and pip agree on no other form"
    assert [path.name for path, text in STAMP["files"]().items() if path.read_text() != text] == [], "run make generate"


def test_one_edit_each_sets_the_version_licence_and_address_of_chart_and_image(clone):
    choose_licence_and_address(clone)
    (clone / "exporter/gpu_health/__init__.py").write_text('__version__ = "9.8.7"\n')
    run(sys.executable, clone / "packaging/stamp.py", env=os.environ | {"PYTHONPATH": str(clone / "exporter")})

    chart = yaml.safe_load(
        run(
            need("helm"),
            "show",
            "chart",
            shutil.copytree(clone / "helm" / NAME, clone / "chart", ignore=shutil.ignore_patterns("files")),
        )
    )
    assert (chart["version"], chart["appVersion"], chart["home"]) == ("9.8.7", "9.8.7", "https://example.org/gpu")
    assert chart["annotations"]["artifacthub.io/license"] == "MIT OR Apache-2.0"
    labels = dict(re.findall(r'org\.opencontainers\.image\.(\w+)="(.*)"', (clone / "Dockerfile").read_text()))
    assert labels == {"title": NAME, "version": "9.8.7", "licenses": "MIT OR Apache-2.0", "url": chart["home"]}
    assert f":{__version__}" not in (clone / "docs/kubernetes.md").read_text()


@pytest.mark.heavy
def test_the_same_edits_reach_the_wheel_and_the_deb(clone):
    choose_licence_and_address(clone)
    for folder in ("examples", "grafana", "node-problem-detector", "prometheus", "slurm", "systemd"):
        shutil.copytree(ROOT / folder, clone / folder)
    package = run(clone / "packaging/deb/build").strip()
    assert run("dpkg-deb", "--field", package, "Homepage") == "https://example.org/gpu\n"
    run("dpkg-deb", "--extract", package, clone / "root")
    assert "License: MIT OR Apache-2.0\n" in (clone / f"root/usr/share/doc/{NAME}/copyright").read_text()
    (metadata,) = clone.glob("root/usr/lib/*/lib/*/site-packages/gpu_health_exporter-*/METADATA")
    assert email.message_from_string(metadata.read_text())["License-Expression"] == "MIT OR Apache-2.0"


@pytest.mark.heavy
def test_a_library_with_another_hash_is_refused(clone):
    lock = clone / "packaging/locks/runtime.txt"
    lock.write_text(f"h11=={locked('runtime', 13)['h11']} --hash=sha256:{'0' * 64}\n")
    result = attempt(clone / "packaging/install-locked", sys.executable, "runtime", clone / "libraries")
    assert result.returncode != 0
    assert "DO NOT MATCH THE HASHES" in result.stderr


@pytest.mark.heavy
def test_an_architecture_without_a_lock_gets_one_and_the_other_locks_stay(clone):
    need("micromamba")
    (lock := clone / "packaging/locks/conda-x86_64.txt").unlink()
    (clone / "packaging/archive/assemble.py").write_text("import sys; print(*sys.version_info[:2])")
    assert run(clone / "packaging/archive/build") == "3 13\n"
    assert "sysroot_linux-64=2.28=" in lock.read_text()
    assert (clone / "packaging/locks/runtime.txt").read_text() == (LOCKS / "runtime.txt").read_text()


@pytest.mark.heavy
def test_a_temporary_folder_that_runs_no_programs_is_named(tmp_path):
    need("micromamba")
    script = 'mount -t tmpfs -o noexec none "$1" && TMPDIR=$1 "$2"'
    result = attempt(*contained(), "sh", "-c", script, "-", tmp_path, ROOT / "packaging/archive/build")
    assert (result.returncode, "set TMPDIR" in result.stderr) == (1, True)


@pytest.fixture
def pythons(tmp_path):
    """A machine whose python3 says that it is 3.6. Returns a function that runs find-python there."""
    (tmp_path / "old").mkdir()
    (tmp_path / "old/sitecustomize.py").write_text("import sys; sys.version_info = (3, 6, 8)")
    (tmp_path / "python3").write_text(f'#!/bin/sh\nPYTHONPATH="{tmp_path}/old" exec "{sys.executable}" "$@"\n')
    (tmp_path / "python3").chmod(0o755)
    (tmp_path / "cat").symlink_to(need("cat"))
    return lambda *chosen: attempt(ROOT / "packaging/find-python", *chosen, env={"PATH": tmp_path, "HOME": tmp_path})


@pytest.mark.parametrize("place", ["python3.12", ".pyenv/versions/3.12.1/bin/python3"])
def test_make_passes_over_an_old_python3(pythons, tmp_path, place):
    (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / place).symlink_to(os.path.realpath(sys.executable))
    assert pythons().stdout.strip().endswith(place)


def test_without_a_new_python_it_says_what_to_do(pythons):
    for result in (pythons(), pythons("python3")):
        assert (result.returncode, result.stdout) == (1, "")
        assert "3.10 or later" in result.stderr and "dnf install" in result.stderr


@pytest.mark.parametrize("flaw", ["too old", "no pip", "its Python was removed"])
def test_make_says_what_to_do_about_an_environment_that_it_cannot_use(pythons, tmp_path, flaw):
    (folder := tmp_path / "venv/bin").mkdir(parents=True)
    python = {"too old": tmp_path / "python3", "no pip": sys.executable}.get(flaw, tmp_path / "gone")
    (folder / "python").symlink_to(python)
    if flaw != "no pip":
        (folder / "pip").touch(0o755)
    result = attempt(need("make"), "-C", ROOT, "dev", f"VENV={folder.parent}")
    assert result.returncode != 0
    assert f"{folder.parent} has no Python 3.10 or later with pip. Remove it" in result.stderr


def test_the_workflow_passes_actionlint_and_calls_the_projects_own_script():
    workflow = ROOT / ".github/workflows/ci.yml"
    run(need("actionlint"), workflow)
    (job,) = yaml.safe_load(workflow.read_text())["jobs"].values()
    assert job["steps"][-1]["run"].splitlines()[-1] == ".ci/run"


def test_the_scripts_pass_shellcheck():
    files = [file for folder in (".ci", "packaging", "slurm") for file in (ROOT / folder).rglob("*") if file.is_file()]
    scripts = [file for file in files if re.match(rb"#!.*sh\n|# shellcheck", file.read_bytes())]
    assert len(scripts) > 15
    run(need("shellcheck"), "--external-sources", *scripts, cwd=ROOT)
