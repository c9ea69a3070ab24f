"""The controller's part of the chart, as it renders."""

import shutil

import pytest
import yaml
from deploying import CHART, render, template

from gpu_health.cli import main

IMAGE = {"image": {"repository": "example.com/exporter"}}
ON = {"enabled": True, "taint": {"enabled": True}}
CLIENT = {"scheme": "https", "serverName": "a.example", "secret": "client", "caKey": "ca.crt", "loginKey": "login"}


def pod_of(objects):
    return objects["Deployment"][0]["spec"]["template"]


def test_it_is_off_by_default():
    assert {"Deployment", "ServiceAccount", "ClusterRole"} & set(render(IMAGE)) == set()


def test_values_reused_from_before_it_existed_give_the_same_defaults(tmp_path):
    old = shutil.copytree(CHART, tmp_path / CHART.name)
    values = yaml.safe_load((old / "values.yaml").read_text())
    del values["controller"]
    (old / "values.yaml").write_text(yaml.safe_dump(values))
    for given in (IMAGE, IMAGE | {"controller": ON}):
        assert render(given, old) == render(given)


def test_the_command_takes_the_arguments_and_the_exporters_service_leaves_it_out(capsys, tmp_path):
    objects = render(IMAGE | {"webConfigSecret": "web", "controller": ON | {"dryRun": True, "client": CLIENT}})
    pod = pod_of(objects)
    assert main([*pod["spec"]["containers"][0]["args"], f"--kubeconfig={tmp_path}/none"]) == 2
    assert "--kubeconfig: " in capsys.readouterr().err
    assert pod["spec"]["volumes"][0]["secret"]["secretName"] == "client"
    selecting = [
        each for each in objects["Service"] if each["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    ]
    assert [each["metadata"]["name"] for each in selecting] == ["gpu-health-exporter-controller"]
    rules = [rule for kind in ("ClusterRole", "Role") for rule in objects[kind][0]["rules"]]
    assert {verb for rule in rules for verb in rule["verbs"]} == {"get", "list", "watch"}


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"webConfigSecret": "web", "controller": ON}, "controller.client.scheme"),
        ({"controller": ON | {"client": {"loginKey": "login"}}}, "controller.client.secret"),
        ({"controller": ON | {"client": CLIENT | {"scheme": "http"}}}, "needs scheme: https"),
        ({"controller": {"taint": {"enabled": True}}}, "needs controller.enabled"),
        ({"controller": {"taint": {"limit": "0%"}}}, "limit"),
        ({"controller": {"taint": {"key": "nvidia.com/gpu"}}}, "key"),
    ],
)
def test_what_cannot_work_is_refused(values, said):
    result = template(IMAGE | values)
    assert (result.returncode, said in result.stderr) == (1, True), result.stderr
