"""The `explain` command, which prints a reason's runbook or the meaning of an Xid. It needs no network and no GPU."""

from __future__ import annotations

import re
from collections.abc import Iterator

from gpu_health.children.launcher import Launcher
from gpu_health.client.setup import set_up_node
from gpu_health.commands import runbooks
from gpu_health.common.errors import BadSetting
from gpu_health.common.text import PROGRAM, printable, suggestion
from gpu_health.config import loading
from gpu_health.config.arguments import Parser
from gpu_health.model import xids
from gpu_health.model.policy import Policy
from gpu_health.outputs import terminal
from gpu_health.sources import kernel_lines
from gpu_health.verdict import fixes

# Matches a plain number, text such as "Xid 79", or a whole line of the kernel log.
_XID = re.compile(r"(?:xid[ _:=-]*)?([0-9]{1,9})|.*?\bxid \([^)]*\): ([0-9]{1,9})\b.*", re.IGNORECASE | re.DOTALL)
_SEVERITIES = {
    "critical": "The GPU is unavailable until it has been repaired.",
    "warning": "The exporter counts this Xid, and the GPU stays in service.",
    "application": "The exporter counts this Xid, and the GPU stays in service.",
    "info": "This Xid follows another event, such as a job that was killed. The GPU stays in service.",
}
_ADVICE = {
    "none": "Nothing, unless the Xid keeps coming back.",
    "restart_app": "Start the program again. If other programs get this Xid on the same GPU, have the GPU tested.",
    "reset_gpu": "End the GPU's jobs and reset it.",
    "reset_bus": "End the GPU's jobs and reset its PCIe bus, with nvidia-smi -r bus.",
    "reboot_node": "Drain the node and reboot it.",
    "check_cooling_power": "Check the card's power cables and cooling.",
    "contact_vendor": "Report the Xid to the vendor, with the output of nvidia-bug-report.sh.",
}


def run(argv: list[str], launcher: Launcher) -> int:
    parser = Parser(
        "explain",
        epilog="Without a name, it lists the runbooks. Exit status: 0 on success; 2 for an unknown name.",
        usage="[REASON | XID]",
    )
    parser.add_argument(
        "name", nargs="*", metavar="REASON | XID", help="A reason such as mig_no_instances, or an Xid such as 79."
    )
    loading.add_flags(parser, shown=False)
    arguments = parser.parse_args(argv)
    settings, name = loading.load(arguments), " ".join(arguments.name).strip()
    if not arguments.name:
        print(*terminal.table(("NAME", "MEANING"), ((name, _title(name)) for name in runbooks.names())), sep="\n")
    elif xid := _XID.fullmatch(name[:1000]):
        with set_up_node(settings, launcher) as node_setup:  # This loads the severities that the site has configured.
            print(*describe_xid(int(xid[1] or xid[2]), node_setup.settings.policy(), xid[0]), sep="\n")
    else:
        print(runbook(name), end="")
    return 0


def _title(name: str) -> str:
    return runbooks.read(name).partition("\n")[0].split(": ", 1)[-1].removeprefix("# ")


def runbook(text: str) -> str:
    """Returns the runbook with this name, path or URL, followed by the shared steps that it links to."""
    name = re.sub(r"[ -]", "_", text.lower().rpartition("/")[2].partition("#")[0].removesuffix(".md"))
    if name not in (names := runbooks.names()):
        hint = suggestion(name[:100], names) or f"; `{PROGRAM} explain` lists the reasons"
        raise BadSetting(f"{printable(text, 100)!r} is neither a reason nor an Xid's number{hint}")
    page = runbooks.read(name)
    page = "\n".join([page, *runbooks.shared_steps(page)])
    # A link does not work in a terminal, so each link to a runbook is replaced by the command that prints the runbook.
    page = re.sub(r"\[([^\]]+)\]\(README\.md#[\w-]+\)", r"\1 (see below)", page)
    return re.sub(r"\[([^\]]+)\]\(([a-z_]+)\.md(#[\w-]+)?\)", rf"\1 (`{PROGRAM} explain \2`)", page)


def describe_xid(xid: int, policy: Policy, record: str = "") -> Iterator[str]:
    """Yields lines that explain an Xid under this site's settings.

    `record` is the kernel log line, if the user gave one.
    """
    is_fatal = kernel_lines.is_fatal(xid, record)
    severity = xids.severity(xid, is_fatal, policy)
    if not (known := xids.XIDS.get(xid)):
        raise BadSetting(
            f"Xid {xid} is not in this version's table, and counts as {severity}; see NVIDIA's Xid Catalog"
        )
    is_lost = xid == xids.FELL_OFF_THE_BUS
    yield f"Xid {xid}: {known.description}." + (" The kernel log says that the GPU has fallen off the bus." * is_lost)
    source = (
        ", as set at this site"
        if xid in policy.xid_severity
        else ", according to this kernel record"
        if is_fatal
        else ""
    )
    yield f"Severity: {severity}{source}. {_SEVERITIES[severity]}"
    if grade := xids.grade(xid, policy):
        yield f"It is critical if its kernel record {grade.words}."
    yield f"Cause: {xids.BLAME_SENTENCES[xids.blame(xid, severity)]}"
    yield f"What to do: {f'{fixes.POWER_CYCLE.text}.' if is_lost else _ADVICE[xids.advice(xid, severity)]}"
    page = "xid_warning" if severity != "critical" else "gpu_lost" if is_lost else "xid_fault"
    yield f"More: {PROGRAM} explain {page}"
