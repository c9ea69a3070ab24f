"""The Dockerfile, built by buildah on a local Debian base, since tests can count on no registry."""

import json
import shutil
import urllib.request

import pytest
from deploying import NAME, attempt, metrics_with, pod_of, render, run, started
from images import Buildah, build_image

from daemon_process import free_port
from programs import ROOT, need
from servers import PATIENCE

ADDRESS = "GPU_HEALTH_WEB_LISTEN_ADDRESS"


@pytest.fixture(scope="module")
def buildah(debian, tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    buildah = Buildah(folder)
    build_image(buildah, debian)
    buildah("from", "--pull-never", "--name=exporter", NAME)
    yield buildah
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def image(buildah):
    return json.loads(buildah("inspect", "--type=image", NAME))["Docker"]["config"]


def test_hadolint_has_no_complaint():
    run(need("hadolint"), ROOT / "Dockerfile")


@pytest.mark.heavy
def test_it_is_not_root_and_asks_for_the_drivers_libraries(buildah, image):
    assert run(*buildah.inside(), "id", "-u").strip() == "60723"
    assert {"NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_DRIVER_CAPABILITIES=utility,compute"} <= set(image["Env"])
    run(*buildah.inside(), "python3", "-c", "import grpc, google.protobuf, lightkube")
    assert image["Labels"]["org.opencontainers.image.version"] == run(*buildah.inside(), NAME, "--version").split()[-1]


@pytest.mark.heavy
def test_the_demo_runs_and_the_health_check_follows_it(buildah, image, tmp_path):
    port = free_port()
    inside = buildah.inside(f"--env={ADDRESS}=127.0.0.1:{port}")
    health_check = [*inside, *image["Healthcheck"]["Test"][1:]]
    assert attempt(*health_check).returncode == 1
    with started([*inside, *image["Entrypoint"], "--demo"], tmp_path / "log", port) as exporter:
        metrics_with(exporter, "gpu_probe_success{")
        with urllib.request.urlopen(f"{exporter.url}/status.json", timeout=PATIENCE) as response:
            assert len(json.load(response)["gpus"]) == 8
        run(*health_check)


@pytest.mark.heavy
@pytest.mark.parametrize("user", [[], ["--user=0", "--cap-drop=ALL"]], ids=["default", "bare-root"])
def test_without_the_kernel_log_it_says_so_and_works_on(buildah, image, tmp_path, user):
    port = free_port()
    inside = buildah.inside(*user, f"--env={ADDRESS}=127.0.0.1:{port}")
    command = [*inside, *image["Entrypoint"], "--kmsg.path=/dev/absent"]
    with started(command, tmp_path / "log", port) as exporter:
        metrics_with(exporter, 'reason="driver_not_loaded"')
        metrics_with(exporter, 'gpu_exporter_source_up{source="kmsg"} 0')
        metrics_with(exporter, 'gpu_exporter_source_up{source="state"} 1')
        exporter.until(lambda: "/dev/absent" in exporter.log.read_text(), "the log to name it")
        run(*inside, NAME, "clear")


@pytest.mark.heavy
@pytest.mark.parametrize("pod_names", [False, True])
def test_it_runs_with_the_charts_commands_user_and_mounts(buildah, image, tmp_path, pod_names):
    objects = render({"config": {"expect": {"gpus": 8}}, "podResources": {"enabled": pod_names}})
    pod = pod_of(objects)
    for volume in pod["volumes"]:
        (tmp_path / volume["name"]).mkdir(0o755)
    (tmp_path / "tmp").chmod(0o777)
    (tmp_path / "config/config.yml").write_text(objects["ConfigMap"][0]["data"]["config.yml"])
    port = free_port()

    def inside(container):
        security = container["securityContext"]
        return buildah.inside(
            f"--user={security['runAsUser']}",
            f"--env={ADDRESS}=127.0.0.1:{port}",
            *(f"--volume={tmp_path / each['name']}:{each['mountPath']}" for each in container["volumeMounts"]),
        )

    (setup,), (container,) = pod["initContainers"], pod["containers"]
    run(*inside(setup), *setup["command"])
    command = [*inside(container), *image["Entrypoint"], *container["args"], "--kmsg.path=/dev/absent"]
    with started(command, tmp_path / "log", port) as exporter:
        metrics_with(exporter, 'gpu_exporter_source_up{source="state"} 1')
        run(*inside(container), NAME, "clear")
        exporter.until((tmp_path / "state/state.json").exists, "the state on the host")
