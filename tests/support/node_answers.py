"""Typical answers of one node about job 7."""

from gpu_health.common.text import iso_time
from gpu_health.history import fleet

# Each has the node's finding, and either the keys of its event or the reason why it can't tell.
ANSWERS = {
    "fine": ("nothing", ""),
    "silent": ("unknown", "no_answer"),
    "rebooted": ("unknown", "reboot"),
    "unseen": ("unknown", "never_seen"),
    "xid79": ("hardware", {"kind": "xid", "xid": 79, "severity": "critical"}),
    "xid43": ("own_code", {"kind": "xid", "xid": 43, "severity": "application"}),
    "shared43": ("unclear", {"kind": "xid", "xid": 43, "severity": "application"}),
    "links": ("unclear", {"kind": "state", "reason": "nvlink_down"}),
    "old_ecc": ("hardware", {"kind": "job", "reason": "ecc_uncorrectable"}),
    "old_loss": ("hardware", {"kind": "job", "reason": "gpu_lost"}),
    "no_mig": ("unclear", {"kind": "job", "reason": "mig_no_instances"}),
    "leaked": ("unclear", {"kind": "job", "reason": "memory_unaccounted"}),
    "crowded": ("nothing", {"kind": "job", "reason": "memory_full"}),
    "stopped": ("unclear", {"kind": "prolog", "reason": "exclusive_held"}),
    "hidden": ("unclear", {"kind": "state", "reason": "ecc_uncorrectable", "finding": "hardware", "slurm_job": ""}),
}


def answer(name, unix=100):
    finding, more = ANSWERS[name]
    document = fleet.without_answer("Connection refused")
    if isinstance(more, str):
        was_seen = more in ("", "reboot")
        return document | {"finding": finding, "unknown_reason": more, "was_seen": was_seen}
    event = {
        "time": iso_time(unix),
        "timestamp": unix,
        "finding": finding,
        "slurm_job": "7",
        "gpu": 3,
        "pci_bus_id": "0000:18:00.0",
        "xid": None,
        "severity": "",
        "reason": "",
        "detail": "",
        "summary": f"The GPU had {more.get('reason') or more['xid']}",
        **more,
    }
    evidence = None if finding == "nothing" else event
    return document | {
        "finding": finding,
        "unknown_reason": "",
        "was_seen": True,
        "evidence": evidence,
        "events": [event],
    }
