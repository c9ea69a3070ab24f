"""Turns a fix that was written for a shell on the node into one for kubectl and the chart's values."""

from __future__ import annotations

import shlex

from gpu_health.common.text import PROGRAM
from gpu_health.model.facts import Pod
from gpu_health.model.policy import Policy
from gpu_health.model.verdicts import OperatorTask, Step
from gpu_health.verdict import fixes

RESTART_EXPORTER = Step("Restart the exporter's pod", "{delete_own_pod}", "kubectl")
_PRIVILEGED = Step("Upgrade the Helm release with --set privileged=true")
_IF_IT_STAYS = Step("If the problem stays, upgrade the Helm release with --set privileged=true")
_LIBRARIES = Step(
    "Remove any NVIDIA_DRIVER_CAPABILITIES or LD_LIBRARY_PATH from the chart's env, so that the pod gets the "
    "driver's own CUDA libraries"
)
# The steps that replace a host's step in a pod.
_REPLACEMENTS = {
    fixes.REBOOT: (
        Step("Drain the node", "kubectl drain {node} --ignore-daemonsets", "kubectl"),
        fixes.REBOOT.with_text("Reboot the node"),
        Step("When the node is back, uncordon it", "kubectl uncordon {node}", "kubectl"),
    ),
    fixes.RESTART_EXPORTER: (Step("If nvidia-smi works, restart the exporter's pod", "{delete_own_pod}", "kubectl"),),
    fixes.ALLOW_DEVICES: (_PRIVILEGED,),
    fixes.GIVE_ACCESS: (_PRIVILEGED,),
    fixes.SHOW_INSTANCES: (
        _PRIVILEGED,
        Step("If the pod is privileged already, restart the exporter's pod", "{delete_own_pod}", "kubectl"),
    ),
    fixes.CHECK_CONTAINERS_DEVICES: (RESTART_EXPORTER,),
    fixes.CHECK_CONTAINERS_UVM: (Step("If jobs work, restart the exporter's pod", "{delete_own_pod}", "kubectl"),),
    fixes.LIFT_ADDRESS_LIMIT: (
        fixes.LIFT_ADDRESS_LIMIT.with_text(
            "A pod inherits any limit on virtual memory from the node's runtime. To see the limit"
        ),
    ),
    fixes.ALLOW_THE_FILE: (Step("Then restart the exporter's pod", "{delete_own_pod}", "kubectl"), _IF_IT_STAYS),
    fixes.INSTALL_LIBRARIES: (_LIBRARIES,),
    fixes.DROP_STUBS: (_LIBRARIES,),
    fixes.RAISE_LIMITS: (Step("Raise or remove the limits in the chart's resources"),),
    fixes.DROP_EXPECT_MIG: (
        Step("This GPU does not support MIG, so remove config.expect.mig from the chart's values"),
    ),
}

# The steps for a node whose driver runs in the GPU Operator's pod, and not from the host's packages and services.
_OF_A_DRIVER_POD: dict[OperatorTask | None, Step] = {
    "restart_driver": Step("Drain the node, then restart the driver's pod", "{delete_driver_pod}", "kubectl"),
    "read_fabric_log": Step(
        "Read Fabric Manager's log", "kubectl exec {driver_pod} -- tail -n 30 /var/log/fabricmanager.log", "kubectl"
    ),
    "read_driver_log": Step("Read the driver's log", "kubectl logs {driver_pod} --tail=50", "kubectl"),
    "keep_module_option": Step("If that helps, add the option to the GPU Operator's driver.kernelModuleConfig"),
}
# The steps for a node with the GPU Operator's MIG manager, which would undo a change made with nvidia-smi.
_OF_THE_MIG_MANAGER: dict[OperatorTask | None, Step] = {
    "mig_off": Step("Turn MIG off with the node's label", "{label_mig}=all-disabled", "kubectl"),
    "mig_on": Step(
        "Turn MIG on with the node's label. If your site has its own MIG layout, use its name instead of all-enabled",
        "{label_mig}=all-enabled",
        "kubectl",
    ),
    "mig_create": Step(
        "Restart the MIG manager, so that it applies the node's layout again", "{delete_mig_manager}", "kubectl"
    ),
}

_BUNDLE = "/tmp/gpu-bundle.tar.gz"  # the image's other folders are read-only


def adapt(steps: list[Step], pod: Pod, policy: Policy) -> list[Step]:
    """Returns steps that need only kubectl and Helm, with their commands rendered."""
    steps = [new for step in steps for new in _REPLACEMENTS.get(step, (step,))]
    steps = [new for step in steps for new in _with_the_operators_way(step, pod)]
    kubectl = _Kubectl(pod, policy.state_flag)
    return [new for step in steps for new in kubectl.render(step)]


def _with_the_operators_way(step: Step, pod: Pod) -> tuple[Step, ...]:
    """Returns the GPU Operator's form of a step, followed by the host's form.

    The host's form is left out if the node's driver is known to run in the GPU Operator's pod.
    """
    if way := _OF_THE_MIG_MANAGER.get(step.operator_task):
        managed = _prefixed("If the GPU Operator's MIG manager runs here, drain the node and", way)
        return managed, _prefixed("Without a MIG manager:", step)
    if way := _OF_A_DRIVER_POD.get(step.operator_task):
        if pod.has_driver_pod:
            return (way,)
        return _prefixed("If the GPU Operator runs the driver:", way), _prefixed(
            "If the driver is installed on the node:", step
        )
    return (step,)


def _prefixed(words: str, step: Step) -> Step:
    return step.with_text(step.text_after(words))


def _as_arguments(step: Step) -> str:
    """Returns the command as arguments for kubectl. kubectl starts no shell, so `sh -c` is added where needed."""
    if not step.needs_shell:
        return step.run
    return f'sh -c "{step.run}"' if "'" in step.run else f"sh -c '{step.run}'"


class _Kubectl:
    """Renders the command of each step as a kubectl command."""

    def __init__(self, pod: Pod, state_flag: str) -> None:
        self._pod, self._state_flag = pod, state_flag
        namespace = f"-n {shlex.quote(pod.namespace)} " if pod.namespace else ""
        own_pod = namespace + shlex.quote(pod.name)
        node = shlex.quote(pod.node) if pod.node else f"$(kubectl get pod {own_pod} -o 'jsonpath={{.spec.nodeName}}')"
        on_this_node = f"-A --field-selector spec.nodeName={node}"
        drivers = f"{on_this_node} -l app.kubernetes.io/component=nvidia-driver"
        name_and_namespace = "'jsonpath={.items[0].metadata.name} -n {.items[0].metadata.namespace}'"
        self._parts = {
            "node": node,
            "driver_pod": f"$(kubectl get pod {drivers} -o {name_and_namespace})",
            "delete_own_pod": f"kubectl delete pod {own_pod}",
            "delete_driver_pod": f"kubectl delete pod {drivers}",
            "delete_mig_manager": f"kubectl delete pod {on_this_node} -l app=nvidia-mig-manager",
            "label_mig": f"kubectl label --overwrite node {node} nvidia.com/mig.config",
        }
        self._in_own_pod = f"kubectl exec {own_pod} -- "
        self._program = self._in_own_pod + PROGRAM
        self._copy_bundle = f" --output {_BUNDLE} && kubectl cp {own_pod}:{_BUNDLE} gpu-bundle.tar.gz"
        self._in_driver_pod = f"kubectl exec {self._parts['driver_pod']} -- "
        self._on_the_host = (
            f"kubectl debug {namespace}node/{node} -it --profile=sysadmin --image=busybox -- chroot /host "
        )

    def render(self, step: Step) -> tuple[Step, ...]:
        finished = Step(step.full_text, rendered=self._line(step))
        if not step.needs_pause or self._runs_in_own_pod(step):
            return (finished,)
        pause, resume = fixes.pause_and_resume(step, self._program, self._state_flag)
        return (
            Step("Pause the exporter", rendered=pause),
            finished,
            Step("If that worked, end the pause", rendered=resume),
        )

    def _line(self, step: Step) -> str:
        if not step.run:
            return ""
        if step.runs_on == "kubectl":
            return step.run.format_map(self._parts)
        if step.runs_on == "exporter":
            return step.render(self._program, self._state_flag) + (self._copy_bundle if step.run == "bundle" else "")
        if self._runs_in_own_pod(step):
            if step.needs_pause:
                return step.render(self._program, self._state_flag)
            return self._in_own_pod + _as_arguments(step)
        in_driver_pod = self._pod.has_driver_pod and step.runs_on in ("driver", "gpu")
        return (self._in_driver_pod if in_driver_pod else self._on_the_host) + _as_arguments(step)

    def _runs_in_own_pod(self, step: Step) -> bool:
        """Says whether the step can run in the exporter's pod.

        The NVIDIA runtime gives that pod nvidia-smi, but only a privileged pod may change a GPU.
        """
        may_use_the_gpu = self._pod.privileged or not step.needs_root
        return step.runs_on == "beside_exporter" or (step.runs_on == "gpu" and may_use_the_gpu)
