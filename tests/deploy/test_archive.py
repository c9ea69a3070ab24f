"""The archive is built, taken apart, and run where there is no Python, an old C library, or a job's environment."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import urllib.request
from pathlib import Path

import bcrypt
import pytest
import trustme
from deploying import NAME, attempt, contained, metrics_with, run, started
from installed import (
    CONFIG,
    ENVIRONMENT,
    NOBODY,
    assert_hooks_start_the_exporter,
    assert_it_has_what_the_manual_names,
    assert_it_runs_as_the_unit_would,
    assert_the_demos_doctor_works,
    inside,
    offline,
)

from daemon_process import free_port
from gpu_health import __version__
from gpu_health.config.arguments import COMMANDS
from programs import ROOT, TOOLS, missing, need
from servers import PATIENCE

pytestmark = pytest.mark.heavy

PLACE = "/srv/my tools: ü"
OF_THE_HOST = {"ld-linux-x86-64", "libc", "libdl", "libgcc_s", "libm", "libpthread", "librt", "libutil"}


def unpack(archive, folder):
    """With new times on the files, as a copy would have."""
    folder.mkdir(parents=True)
    run("tar", "-xf", archive, "-C", folder, "--strip-components=1", "--touch")
    return folder


@pytest.fixture(scope="module")
def top(archive, tmp_path_factory):
    folder = unpack(archive, tmp_path_factory.mktemp("unpacked") / "my tools")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def binaries(top):
    """What readelf says of each."""
    files = [file for file in top.rglob("*") if file.is_file() and file.read_bytes()[:4] == b"\x7fELF"]
    assert len(files) > 50
    return {file: run(need("readelf"), "--dynamic", "--version-info", "--wide", file) for file in files}


@pytest.fixture
def node(archive, bare_node):
    unpack(archive, bare_node / PLACE[1:])
    return bare_node


@pytest.fixture
def job(top, tmp_path):
    """The variables of a job in which everything that could be picked up by mistake is broken."""
    for name in ("sitecustomize", "usercustomize", "encodings", "os", "json", "ctypes", "pydantic", "gpu_health"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the job has its own')")
    for library in (top / "runtime/lib").glob("*.so*"):
        for name in (library.name, library.name.replace("-gpu-health", "")):
            (tmp_path / name).write_text("not a library")
    folders = "CONDA_PREFIX LD_LIBRARY_PATH PYTHONHOME PYTHONPATH PYTHONPYCACHEPREFIX PYTHONUSERBASE VIRTUAL_ENV"
    return dict.fromkeys(folders.split(), str(tmp_path)) | {
        "PATH": "/nowhere",
        "PYTHONEXECUTABLE": "/bin/false",
        "PYTHONPLATLIBDIR": "elsewhere",
        "PYTHONVERBOSE": "1",
        "PYTHONWARNINGS": "error",
        "BASH_FUNC_module%%": "() { :; }",
    }


def test_it_is_small_and_holds_nothing_of_its_builder(archive, top):
    assert archive.stat().st_size <= 40 * 2**20
    with tarfile.open(archive) as tar:
        entries = tar.getmembers()
    assert {entry.name.partition("/")[0] for entry in entries} == {f"{NAME}-{__version__}"}
    assert {(entry.uid, entry.gid, entry.mode) for entry in entries} == {(0, 0, 0o755), (0, 0, 0o644)}
    builder = re.compile(rb"/tmp\.\w{10}/|" + re.escape(os.fsencode(ROOT / "packaging")))
    assert [file for file in top.rglob("*") if file.is_file() and builder.search(file.read_bytes())] == []


def test_no_symbol_is_newer_than_el_8_has(binaries):
    newest = {"GLIBC": (2, 28), "GCC": (7, 0, 0)}
    asked = {
        (file.name, library, tuple(map(int, version.split("."))))
        for file, text in binaries.items()
        for library, version in re.findall(r"Name: (GLIBC|GCC)_([\d.]+)", text.partition("Version needs")[2])
    }
    assert {library for _, library, _ in asked} == set(newest)
    assert [each for each in asked if each[2] > newest[each[1]]] == []


def test_it_needs_only_the_c_library_and_its_own_libraries_have_private_names(top, binaries):
    own = {file.name for file in binaries if file.parent == top / "runtime/lib"}
    assert own and all("-gpu-health.so" in name for name in own)
    assert not [name for name in own if re.search("nvidia|cuda|stdc|gcc", name)]
    for file, text in binaries.items():
        needed = set(re.findall(r"\(NEEDED\).*\[(.*)\]", text))
        assert {name.partition(".so")[0] for name in needed - own} <= OF_THE_HOST, file
        assert all(path.startswith("$ORIGIN") for path in re.findall(r"\(R(?:UN)?PATH\).*\[(.*)\]", text)), file


def test_what_a_driver_loads_by_name_is_the_hosts_even_once_ours_is_loaded(top):
    names = ["libcrypto.so.3", "libz.so.1", "libstdc++.so.6", "libgcc_s.so.1"]
    code = "import ctypes, ssl, sys, zlib; [*map(ctypes.CDLL, sys.argv[1:])]; print(open('/proc/self/maps').read())"
    maps = run(top / "runtime/python3", "-c", code, *names, env={})
    assert "libcrypto-gpu-health" in maps
    for name in names:
        assert re.search(rf" (/usr)?/lib\S*/{re.escape(name)}", maps)


def test_everything_that_it_carries_has_its_licence(top):
    packages = {info.name.partition("-")[0] for info in top.glob("runtime/lib/*/site-packages/*.dist-info")}
    sources = {
        "libbz2": "bzip2",
        "libcrypto": "openssl",
        "libssl": "openssl",
        "libsqlite3": "libsqlite",
        "libz": "libzlib",
    }
    libraries = {file.name.partition("-")[0] for file in top.glob("runtime/lib/*.so*")}
    carried = {"python", *packages, *(sources.get(name, name) for name in libraries)} - {"gpu_health_exporter"}
    texts = {
        folder.name.lower().replace("-", "_"): b"".join(
            file.read_bytes() for file in folder.glob("*") if file.is_file()
        )
        for folder in top.glob("licenses/*/")
        if folder.is_dir()
    }
    assert [name for name in carried if len(texts.get(name.lower(), b"")) < 200] == []
    assert not [name for name, text in texts.items() if text.lstrip().startswith(b"GNU GENERAL PUBLIC")]


def test_every_module_imports_from_bytecode_that_outlasted_the_unpacking(top):
    code = """
import importlib, importlib.machinery, pkgutil, gpu_health
def refuse(self, data, path, **options):
    raise SystemExit(f"compiled {path}")
importlib.machinery.SourceFileLoader.source_to_code = refuse
for module in pkgutil.walk_packages(gpu_health.__path__, "gpu_health."):
    try:
        module.name.endswith("__main__") or importlib.import_module(module.name)
    except ModuleNotFoundError as error:
        print(error.name.partition(".")[0])
"""
    absent = set(run(top / "runtime/python3", "-IB", "-c", code).split())
    assert absent <= {"anyio", "google", "grpc", "httpx2", "lightkube", "msgspec"}  # the image's extras


def test_its_python_has_all_that_we_use_of_the_standard_library(top):
    """A Python that is built for an old C library lacks some functions, such as os.memfd_create."""
    code = """
import ast, importlib, pathlib, sys, gpu_health
def has(module, name):
    try:
        return hasattr(__import__(module, fromlist=[name]), name)
    except ImportError:
        return False
for file in pathlib.Path(gpu_health.__file__).parent.rglob("*.py"):
    nodes = list(ast.walk(ast.parse(file.read_bytes())))
    imported = {it.asname or it.name: it.name for node in nodes if type(node) is ast.Import for it in node.names}
    used = {(module, "__name__") for module in imported.values()}
    for node in nodes:
        if type(node) is ast.ImportFrom:
            used |= {(node.module, name.name) for name in node.names}
        elif type(node) is ast.Attribute and ast.unparse(node.value) in imported:
            used.add((imported[ast.unparse(node.value)], node.attr))
    for module, name in used:
        if module.partition(".")[0] in sys.stdlib_module_names:
            print(module, name, has(module, name))
"""
    used = run(top / "runtime/python3", "-IB", "-c", code).splitlines()
    assert {"os getpid True", "pathlib Path True", "urllib.parse urlsplit True"} <= set(used)
    assert [line for line in used if line.endswith("False")] == []


def test_every_command_runs_on_its_python(top, job, tmp_path):
    """The other tests run on the developer's. `pause`, `resume`, `clear` and the hooks have tests of their own here."""
    expected = {
        "check --demo": (1, "gpu_lost"),
        "history --demo": (0, "Xid"),
        "explain 79": (0, "bus"),
        "probe --demo --gpus=7": (0, "7"),
        "qualify --demo --gpus=7": (0, "passed"),
        "bundle --demo --gpus=6": (0, "Wrote"),
        "report --demo": (0, "Wrote"),
        "completion bash": (0, "doctor"),
        "kubernetes": (2, "controller extra"),
    }
    elsewhere = {"doctor", "pause", "resume", "clear", "slurm"}
    assert {line.split()[0] for line in expected} | elsewhere == set(COMMANDS)
    for line, (status, text) in expected.items():
        result = attempt(top / NAME, *line.split(), env=job | {"HOME": str(tmp_path)}, cwd=tmp_path)
        assert (result.returncode, text in result.stdout + result.stderr) == (status, True), (line, result)


def test_a_fix_runs_as_pasted_though_nothing_is_installed(node, tmp_path):
    port = free_port()
    ours = [f"{PLACE}/{NAME}", "--state.dir=/tmp/state", "--kmsg.path=/dev/null"]
    command = [*inside(node), *ours, f"--web.listen-address=127.0.0.1:{port}"]
    with started(command, tmp_path / "log", port, env=ENVIRONMENT) as exporter:
        metrics_with(exporter, 'reason="driver_not_loaded"')
        offline(node, *ours, "pause", "--for=10m")
        metrics_with(exporter, 'reason="paused"')
        with urllib.request.urlopen(f"{exporter.url}/status.json", timeout=PATIENCE) as response:
            (fix,) = [each["fix"] for each in json.load(response)["conditions"] if each["reason"] == "paused"]
        offline(node, "sh", "-c", fix.partition("sudo ")[2])
        metrics_with(exporter, 'reason="driver_not_loaded"')


def test_doctor_and_its_children_work_in_a_jobs_environment(top, job, tmp_path):
    assert_the_demos_doctor_works(top / NAME, env=job, cwd=tmp_path)


@pytest.mark.parametrize("locale", [{}, {"LC_CTYPE": "C"}, {"LC_CTYPE": "C.UTF-8"}], ids=["none", "c", "utf-8"])
def test_a_paused_command_gets_the_environment_and_its_arguments_untouched(top, job, tmp_path, locale):
    pause = [top / NAME, "pause", f"--state.dir={tmp_path}/state", "--"]
    seen = run(*pause, "/usr/bin/env", "-0", env=job | locale)
    assert dict(entry.split("=", 1) for entry in seen.split("\0")[:-1]) == job | locale
    words = [b"", b"a b", b"-I", b"\xff"]
    printed = subprocess.check_output([*pause, "/usr/bin/printf", r"%s\n", *words], env=job | locale)
    assert printed.split(b"\n")[:-1] == words


def test_doctor_asks_the_users_python_in_the_users_environment(top, tmp_path):
    (tmp_path / "torch.py").write_text(
        f"import os; open({str(tmp_path / 'seen')!r}, 'wb').write(open('/proc/self/environ', 'rb').read())"
    )
    variables = {"PYTHONPATH": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "7"}
    result = attempt(top / NAME, "doctor", "--demo", f"--python={sys.executable}", env=variables)
    assert "CUDA_VISIBLE_DEVICES: '7'" in result.stdout
    seen = dict(entry.split("=", 1) for entry in (tmp_path / "seen").read_text().split("\0")[:-1])
    assert {name: value for name, value in seen.items() if name in variables or "CUDA" not in name} == variables


def test_the_command_copied_alone_says_what_is_wrong_and_blames_no_gpu(top, tmp_path):
    result = attempt(shutil.copy(top / NAME, tmp_path), "check")
    assert result.returncode == 126
    assert "move its whole folder" in result.stderr


def test_anyone_runs_it_read_only_through_a_link_with_no_python(node):
    (node / "usr/local/bin/gpu").symlink_to(f"{PLACE}/{NAME}")
    script = 'mount --bind -o ro /srv /srv && ! touch /srv/x 2>/dev/null && exec "$@"'
    assert_the_demos_doctor_works(*inside(node), "--net", "sh", "-c", script, "-", *NOBODY, "gpu")


def test_its_hooks_find_it_where_it_lies(node):
    assert (
        "there is no program"
        not in attempt(*inside(node), f"{PLACE}/{NAME}", "slurm", "check-settings", env=ENVIRONMENT).stdout
    )
    assert_hooks_start_the_exporter(node, f"{PLACE}/slurm")


def follow_the_manual(root, archive, after):
    """On a hardened host, where sudo keeps a strict umask. No systemd runs there, to stop or start anything."""
    page = (ROOT / "docs/deployment.md").read_text()
    steps = re.search(r"```sh\n(.*?)```", page.partition(after)[2], re.DOTALL)[1]
    steps = re.sub(r"sudo | --now", "", re.sub(r"systemctl (?=stop|start|daemon-reload)", ": ", steps))
    shutil.copy(archive, root)
    offline(root, "sh", "-ec", f"umask 027\n{steps}")


def test_it_has_the_files_that_the_manual_has_an_admin_install(top):
    assert_it_has_what_the_manual_names(top)


def test_the_manuals_steps_keep_the_user_and_the_config_of_an_earlier_install(archive, bare_node):
    offline(bare_node, "useradd", "--system", NAME)
    (bare_node / CONFIG).parent.mkdir()
    (bare_node / CONFIG).write_text("expect: {gpus: 8}\n")
    follow_the_manual(bare_node, archive, "### As a service")
    assert (bare_node / CONFIG).read_text() == "expect: {gpus: 8}\n"


@pytest.mark.parametrize("upgraded", [False, True], ids=["new", "upgraded"])
def test_the_manuals_steps_make_a_service_of_it(archive, bare_node, tmp_path, upgraded):
    follow_the_manual(bare_node, archive, "### As a service")
    if upgraded:
        for old in (f"opt/{NAME}/runtime/{NAME}.py", f"etc/systemd/system/{NAME}.service"):
            (bare_node / old).write_text("of the old release")
        follow_the_manual(bare_node, archive, "To upgrade")
    assert [each.name for each in (bare_node / "opt").iterdir()] == [NAME]
    assert offline(bare_node, "systemctl", "is-enabled", NAME) == "enabled\n"
    offline(bare_node, "systemd-analyze", "verify", "--recursive-errors=no", "--man=no", f"{NAME}.service")
    assert_it_runs_as_the_unit_would(bare_node, tmp_path / "log")


def test_check_trusts_the_hosts_authorities_wherever_the_distribution_keeps_them(top, node, tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    web = {
        "tls_server_config": {"cert_file": str(pem), "key_file": str(pem)},
        "basic_auth_users": {"admin": bcrypt.hashpw(b"secret", bcrypt.gensalt(4)).decode()},
    }
    (tmp_path / "web.yml").write_text(json.dumps(web))
    port = free_port()
    flags = ["--demo", f"--web.listen-address=127.0.0.1:{port}", f"--web.config.file={tmp_path}/web.yml"]

    def check():
        result = attempt(
            *inside(node),
            f"{PLACE}/{NAME}",
            "check",
            f"--url=https://admin:secret@127.0.0.1:{port}",
            "--format=json",
            env=ENVIRONMENT,
        )
        return result.stdout + result.stderr

    with started([top / NAME, *flags], tmp_path / "log", port) as exporter:
        exporter.until(lambda: "see --url.ca-file" in check(), "a certificate that nobody vouches for")
        assert Path(f"/proc/{exporter.process.pid}/comm").read_text() == NAME[:15] + "\n"
        for store in (node / "etc/pki/tls/certs/ca-bundle.crt", node / "etc/ssl/certs/ca-certificates.crt"):
            store.parent.mkdir(parents=True, exist_ok=True)
            authority.cert_pem.write_to_path(store)
            exporter.until(lambda: '"uuid"' in check(), f"an answer with {store}")
            store.unlink()


def test_it_runs_on_glibc_2_28_and_nothing_else(archive, tmp_path):
    if not (old := TOOLS / "glibc-2.28").exists():
        missing("glibc 2.28")
    root = tmp_path / "root"
    unpack(archive, root / "opt")
    shutil.copytree(old / "x86_64-conda-linux-gnu/sysroot/lib64", root / "lib64", symlinks=True)
    shutil.copy(old / "lib/libgcc_s.so.1", root / "lib64")
    for folder in ("dev", "proc", "tmp"):
        (root / folder).mkdir()
    (root / "tmp").chmod(0o1777)
    run("cp", "-a", "/dev/null", root / "dev")
    there = [*contained(), f"--root={root}", "--setuid=12345", "--setgid=12345"]
    assert (
        run(*there, "/opt/runtime/python3", "-c", "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))")
        == "glibc 2.28\n"
    )
    run(*there, "/opt/runtime/python3", "-c", "import bcrypt, bz2, decimal, lzma, sqlite3, ssl, yaml._yaml")

    assert_the_demos_doctor_works(*there, f"/opt/{NAME}")
    port = free_port()
    command = [*there, f"/opt/{NAME}", "--demo", f"--web.listen-address=127.0.0.1:{port}"]
    with started(command, tmp_path / "log", port, env=ENVIRONMENT) as exporter:
        metrics_with(exporter, "gpu_probe_last_success_timestamp_seconds{")
    shutil.rmtree(root)
