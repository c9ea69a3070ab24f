"""Turns a fix that was written for a shell on the node into one for kubectl and the chart's values."""

from __future__ import annotations

import re
import shlex

from gpu_health.model.facts import Pod
from gpu_health.model.policy import Policy
from gpu_health.model.verdicts import Step
from gpu_health.verdict import fixes

RESTART_OURSELVES = Step("Restart the exporter's pod", "{delete_own_pod}")
_PRIVILEGED = Step("Upgrade the Helm release with --set privileged=true")
_IF_IT_STAYS = Step("If it stays, upgrade the Helm release with --set privileged=true")
_LIBRARIES = Step(
    "Take any NVIDIA_DRIVER_CAPABILITIES or LD_LIBRARY_PATH out of the chart's env, so that the pod gets the "
    "driver's own CUDA libraries"
)
_INSTEAD = {
    fixes.REBOOT: (
        Step("Drain the node", "kubectl drain {node} --ignore-daemonsets"),
        Step("Reboot it", "sudo reboot"),
        Step("Once it is back", "kubectl uncordon {node}"),
    ),
    fixes.RESTART_OURSELVES: (Step("If it works, restart the exporter's pod", "{delete_own_pod}"),),
    fixes.ALLOW_DEVICES: (_PRIVILEGED,),
    fixes.GIVE_ACCESS: (_PRIVILEGED,),
    fixes.SHOW_INSTANCES: (_PRIVILEGED, Step("If that is set already, restart the exporter's pod", "{delete_own_pod}")),
    fixes.CHECK_CONTAINERS_DEVICES: (RESTART_OURSELVES,),
    fixes.CHECK_CONTAINERS_UVM: (Step("If jobs work, restart the exporter's pod", "{delete_own_pod}"),),
    fixes.LIFT_ADDRESS_LIMIT: (Step("A pod inherits any such limit from the node's runtime. See it", "ulimit -v"),),
    fixes.ALLOW_THE_FILE: (Step("Then restart the exporter's pod", "{delete_own_pod}"), _IF_IT_STAYS),
    fixes.INSTALL_LIBRARIES: (_LIBRARIES,),
    fixes.DROP_STUBS: (_LIBRARIES,),
    fixes.RAISE_LIMITS: (Step("Raise or remove the limits in the chart's resources"),),
    fixes.DROP_EXPECT_MIG: (Step("This GPU has no MIG, so take config.expect.mig out of the chart's values"),),
}

# What a driver's pod does in place of the host's services and packages, by a pattern for the host's command.
_OF_A_DRIVER_POD = {
    r"systemctl (restart|enable)|dkms autoinstall|modprobe nvidia$": Step(
        "Drain the node, then restart the driver's pod", "{delete_driver_pod}"
    ),
    r"journalctl -u nvidia-fabricmanager": Step(
        "Read Fabric Manager's log", "kubectl exec {driver_pod} -- tail -n 30 /var/log/fabricmanager.log"
    ),
    r"journalctl|systemctl status|dkms status": Step("Read the driver's log", "kubectl logs {driver_pod} --tail=50"),
    r"tee /etc/modprobe\.d": Step("If that helps, keep the option in the GPU Operator's driver.kernelModuleConfig"),
}
# The MIG manager would undo a change that was made behind its back.
_OF_THE_MIG_MANAGER = {
    r" -mig 0": Step("turn MIG off with its label", "{label_mig}=all-disabled"),
    r" -mig 1": Step("turn MIG on with its label, or name the site's layout there", "{label_mig}=all-enabled"),
    r" -cgi ": Step("restart it, so that it applies the node's layout again", "{delete_mig_manager}"),
}

_OURS = "sudo gpu-health-exporter "
_ABOUT_OURSELVES = ("ls -l /dev/nvidia", "ldconfig ", "ulimit ")
_OF_THE_DRIVER = re.compile(r"nvidia-(smi|modprobe|bug-report)|modinfo |sh -c 'modprobe|ls /lib/firmware")
_NEEDS_A_SHELL = re.compile(r"[|&*]|^ulimit ")
_BUNDLE = "/tmp/gpu-bundle.tar.gz"  # the image's other folders are read-only


def fit(steps: list[Step], pod: Pod, policy: Policy) -> list[Step]:
    steps = [new for step in steps for new in _INSTEAD.get(step, (step,))]
    steps = [new for step in steps for new in _with_the_operators_way(step, pod)]
    kubectl = _Kubectl(pod)
    return [new for step in steps for new in kubectl.run(step, policy)]


def _with_the_operators_way(step: Step, pod: Pod) -> tuple[Step, ...]:
    """Its way comes first, and the host's follows where we can't know which the node has."""
    for pattern, way in _OF_THE_MIG_MANAGER.items():
        if re.search(pattern, step.command):
            managed = Step(f"Where the GPU Operator's MIG manager runs, drain the node and {way.text}", way.command)
            return managed, Step(f"Without a MIG manager: {_continuing(step.text)}", step.command)
    for pattern, way in _OF_A_DRIVER_POD.items():
        if re.search(pattern, step.command):
            if pod.has_driver_pod:
                return (way,)
            operators = Step(f"Where the GPU Operator runs the driver: {_continuing(way.text)}", way.command)
            return operators, Step(f"Where the node has its own: {_continuing(step.text)}", step.command)
    return (step,)


def _continuing(text: str) -> str:
    return re.sub("^(either|or) ", "", text[0].lower() + text[1:])


def _as_arguments(command: str) -> str:
    """kubectl starts no shell, and the caller's must not take a pipe or a wildcard for its own."""
    needs_one = _NEEDS_A_SHELL.search(command) and not command.startswith("sh -c ")
    if not needs_one:
        return command
    return f'sh -c "{command}"' if "'" in command else f"sh -c '{command}'"


class _Kubectl:
    def __init__(self, pod: Pod) -> None:
        self._pod = pod
        self._namespace = f"-n {shlex.quote(pod.namespace)} " if pod.namespace else ""
        self._name = shlex.quote(pod.name)
        ourselves = self._namespace + self._name
        node = shlex.quote(pod.node) if pod.node else f"$(kubectl get pod {ourselves} -o 'jsonpath={{.spec.nodeName}}')"
        on_this_node = f"-A --field-selector spec.nodeName={node}"
        drivers = f"{on_this_node} -l app.kubernetes.io/component=nvidia-driver"
        name_and_namespace = "'jsonpath={.items[0].metadata.name} -n {.items[0].metadata.namespace}'"
        self._parts = {
            "node": node,
            "driver_pod": f"$(kubectl get pod {drivers} -o {name_and_namespace})",
            "delete_own_pod": f"kubectl delete pod {ourselves}",
            "delete_driver_pod": f"kubectl delete pod {drivers}",
            "delete_mig_manager": f"kubectl delete pod {on_this_node} -l app=nvidia-mig-manager",
            "label_mig": f"kubectl label --overwrite node {node} nvidia.com/mig.config",
        }
        self._in_own_pod = f"kubectl exec {ourselves} -- "
        self._in_driver_pod = f"kubectl exec {self._parts['driver_pod']} -- "
        self._on_the_host = (
            f"kubectl debug {self._namespace}node/{node} -it --profile=sysadmin --image=busybox -- chroot /host "
        )

    def run(self, step: Step, policy: Policy) -> tuple[Step, ...]:
        text, command = step
        if not command:
            return (step,)
        if command.startswith(("{", "kubectl ")):
            return (Step(text, command.format_map(self._parts)),)
        held_back = command.removeprefix(fixes.paused("", policy))
        if held_back != command and self._place(held_back, changes=True) != self._in_own_pod:
            elsewhere, separator, afterwards = held_back.partition(f" && {_OURS}")
            return (
                Step("Pause the exporter", self._ours(f"{fixes.exporter('pause', policy)} --for 10m")),
                Step(text, self._other(f"sudo {elsewhere}")),
                Step("If that worked", self._ours(fixes.exporter("resume", policy) + separator + afterwards)),
            )
        return (Step(text, self._ours(command) if command.startswith(_OURS) else self._other(command)),)

    def _ours(self, command: str) -> str:
        if command.startswith(f"{_OURS}bundle"):
            command += f" --output {_BUNDLE} && kubectl cp {self._namespace}{self._name}:{_BUNDLE} gpu-bundle.tar.gz"
        return command.replace(_OURS, f"{self._in_own_pod}gpu-health-exporter ")

    def _other(self, command: str) -> str:
        plain = re.sub(r"\bsudo ", "", command)
        return self._place(plain, changes=plain != command) + _as_arguments(plain)

    def _place(self, command: str, changes: bool) -> str:
        """The NVIDIA runtime gives our pod nvidia-smi, but only a privileged one may change a GPU with it."""
        is_smi = command.startswith("nvidia-smi ") and command != fixes.LIST_GPUS_ON_THE_HOST.command
        if command.startswith(_ABOUT_OURSELVES) or (is_smi and (self._pod.privileged or not changes)):
            return self._in_own_pod
        return self._in_driver_pod if self._pod.has_driver_pod and _OF_THE_DRIVER.match(command) else self._on_the_host
