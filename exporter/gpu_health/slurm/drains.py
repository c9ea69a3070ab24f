"""Drains, reboots and resumes the node. No other module changes the node's state in Slurm.

The hooks only ever change or end a drain that is their own.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager

from gpu_health.common.errors import UserError
from gpu_health.model.slurm_report import SlurmReport
from gpu_health.model.status import Status
from gpu_health.slurm import drain_limit, drain_reason, incidents
from gpu_health.slurm.drain_reason import NO_NOTE, Note
from gpu_health.slurm.hook import Hook
from gpu_health.slurm.node_state import SlurmNodeState
from gpu_health.status.findings import Card, Finding, describe
from gpu_health.status.resume_rules import Drain

_LOCK_WAIT = 2.0
_PROLOG_ERROR = "Prolog error"  # Slurm's own reason for a node whose Prolog has failed
# Some releases of Slurm keep the reason after a resume, and use it again for their own next drain. The hooks would take
# that drain for theirs, so they leave this reason behind. The other releases discard it.
_AFTER_A_DRAIN = "Reason=resumed"
# Slurm gives the time of a reason in whole seconds. After this wait, every drain of the same second can be seen.
WAIT_FOR_OTHER_DRAINS = 1.1
# For this many seconds after a hook found the limit reached, a Prolog or Epilog does not list the cluster again.
_OVER_LIMIT_LASTS = 120.0


def own_drain(hook: Hook, node_state: SlurmNodeState) -> Drain | None:
    """Returns the drain that the hooks made, or None if the node has no such drain.

    If no saved record matches the node's drain reason, the findings are read from the text of the reason.
    """
    if "DRAIN" not in node_state.states:
        return None
    is_from_hooks = node_state.is_drained_by_hooks
    saved = hook.records.drain() if is_from_hooks or node_state.reason == _PROLOG_ERROR else None
    if saved and node_state.reason in saved.reasons:
        return saved
    from_text = tuple(drain_reason.parse(node_state.reason))
    return Drain(from_text, from_text) if is_from_hooks else None


def add_findings(hook: Hook, found: Sequence[Finding], status: Status, stops_job: bool = False) -> bool:
    """Drains the node, and adds these findings to those that the drain reason already names.

    Returns False if `drain-limit` keeps the node in service. `stops_job` says that the caller is a Prolog that fails
    unless False is returned.
    """
    hook.note_fault()
    is_limited = _is_limited(hook, found, status)
    with _drain_lock(hook):
        if is_limited and 0 <= time.time() - (hook.records.report().over_limit_at or 0) < _OVER_LIMIT_LASTS:
            hook.log.warning(f"not draining, because drain-limit is reached: {describe(found)}")
            return False
        try:
            node_state = hook.node.read_state()
            earlier = own_drain(hook, node_state) or Drain()
            return _drain_within_limit(hook, node_state, [*earlier.current, *found], status)
        except UserError as error:
            if not stops_job:
                raise
            hook.log.warning(f"the node was not drained: {error}")
            if not (is_limited or hook.settings.dry_run):
                # Slurm will drain the node because the Prolog fails. The record lets the health check take that over.
                _save(hook, Drain(), found, status, [_PROLOG_ERROR])
            return not is_limited


def replace_findings(
    hook: Hook, before: SlurmNodeState, found: Sequence[Finding], status: Status, note: Note = NO_NOTE
) -> None:
    """Drains the node with a reason that names only these findings.

    `before` is the node's state when this hook started. Nothing changes if the reason has changed since then, because
    that information is newer than `status`.
    """
    with _drain_lock(hook):
        node_state = hook.node.read_state()
        if node_state.reason == before.reason and node_state.is_out_of_service == before.is_out_of_service:
            _drain_within_limit(hook, node_state, found, status, note)


def reboot(hook: Hook, before: SlurmNodeState, found: Sequence[Finding], status: Status, note: Note) -> None:
    """Asks Slurm to reboot the drained node, unless its reason has changed. The same request sets the new reason.

    The request has neither ASAP nor a next state, because with either of them Slurm would end the drain after the boot.
    """
    with _drain_lock(hook):
        node_state = hook.node.read_state()
        if node_state.reason == before.reason and (drain := own_drain(hook, node_state)):
            reason = drain_reason.write(found, note)
            _save(hook, drain, found, status, [reason, node_state.reason])
            hook.node.reboot(reason)
            hook.log.warning(f"asked Slurm to reboot {hook.node.name}: {reason}")


def resume(hook: Hook, before: SlurmNodeState) -> None:
    """Resumes the node, unless its reason has changed or a new state forbids that."""
    with _drain_lock(hook):
        node_state = hook.node.read_state()
        is_unchanged = node_state.reason == before.reason and "DRAIN" in node_state.states
        # The caller has found the new boot that a DOWN node needs.
        if not is_unchanged or node_state.why_not_resume(has_booted_anew="DOWN" in before.states):
            return
        if hook.settings.dry_run:
            hook.log.warning(f"dry run: would resume {hook.node.name}, which has the reason: {node_state.reason}")
            return
        hook.node.update("State=RESUME", _AFTER_A_DRAIN)
        incidents.end(hook, by_admin=False)
        _forget(hook)
        hook.log.warning(f"resumed {hook.node.name}, which was drained with the reason: {node_state.reason}")


def forget_ended_drain(hook: Hook, before: SlurmNodeState) -> None:
    """Removes what is left of a drain that an admin or Slurm has ended: its record, and its reason in Slurm."""
    if before.is_out_of_service or not (drain_reason.is_from_hooks(before.reason) or hook.records.drain()):
        return
    with _drain_lock(hook):
        node_state = hook.node.read_state()
        if node_state.is_out_of_service or hook.settings.dry_run:
            return
        incidents.end(hook, by_admin=True)
        _forget(hook)
        if drain_reason.is_from_hooks(node_state.reason):
            hook.node.update(_AFTER_A_DRAIN)


def _drain_lock(hook: Hook) -> AbstractContextManager[bool]:
    """Waits for other hooks to finish their changes. Half of the remaining time is kept for this hook's own change."""
    return hook.records.lock("drain", min(_LOCK_WAIT, (hook.node.deadline - time.monotonic()) / 2))


def _is_limited(hook: Hook, found: Sequence[Finding], status: Status) -> bool:
    effects = drain_limit.effects_here(_usual_effects(hook), status)
    return hook.settings.drain_limit < 1 and drain_limit.applies(found, effects)


def _usual_effects(hook: Hook) -> drain_limit.Effects:
    return drain_limit.usual_effects(hook.exporter.settings.condition_effect.items())


def _places(hook: Hook) -> drain_limit.Places:
    return drain_limit.places(hook.node.list_nodes(), hook.settings.drain_limit, _usual_effects(hook))


def _drain_within_limit(
    hook: Hook, node_state: SlurmNodeState, found: Sequence[Finding], status: Status, note: Note = NO_NOTE
) -> bool:
    """Drains the node, and returns False if `drain-limit` keeps it in service. The caller must hold the drain lock."""
    if node_state.is_out_of_service or not _is_limited(hook, found, status):
        _drain(hook, node_state, found, status, note)
        return True
    places = _places(hook)
    if len(places.taken_by) < places.limit:
        _drain(hook, node_state, found, status, note)
        if hook.settings.dry_run or _keeps_its_place(hook, places):
            return True
        hook.node.update("State=UNDRAIN", _AFTER_A_DRAIN)  # A resume would also cancel a planned reboot.
        incidents.cancel(hook)
        _forget(hook)
    hook.log.warning(
        f"not draining, because drain-limit is reached ({places.limit} of {places.gpu_nodes} GPU nodes): "
        f"{describe(found)}"
    )
    hook.records.save_report(SlurmReport(over_limit_at=time.time(), is_dry_run=hook.settings.dry_run))
    return False


def _keeps_its_place(hook: Hook, before: drain_limit.Places) -> bool:
    """Says whether the node that was just drained may stay drained. If Slurm does not answer, the node may."""
    time.sleep(max(0, min(WAIT_FOR_OTHER_DRAINS, hook.node.deadline - time.monotonic() - 1)))
    try:
        if drain_limit.keeps_its_place(hook.node.name, before, _places(hook)):
            return True
        return not hook.node.read_state().is_drained_by_hooks  # An admin may have taken the drain over meanwhile.
    except UserError as error:
        hook.log.warning(f"drain-limit was not checked again after the drain: {error}")
        return True


def _drain(hook: Hook, node_state: SlurmNodeState, found: Sequence[Finding], status: Status, note: Note) -> None:
    """Saves the drain's record, and sets the drain reason in Slurm.

    Nothing changes if someone else has taken the node out of service.
    """
    earlier = own_drain(hook, node_state)
    if (is_resetting := incidents.is_resetting(hook)) and note == NO_NOTE:
        note = Note("the reset has not ended yet", is_repairing=True)
    tried = incidents.tried_steps(hook, node_state) if earlier or is_resetting else ()
    reason = drain_reason.write(found, note._replace(tried=tried))
    if node_state.is_out_of_service and not earlier:
        hook.log.info(f"keeping the reason {node_state.reason!r}, which someone else set, instead of {reason!r}")
        return
    is_new = not earlier or reason != node_state.reason
    if hook.settings.dry_run:
        if is_new:
            hook.log.warning(f"dry run: would drain {hook.node.name}: {reason}")
        return
    _save(hook, earlier or Drain(), found, status, [reason, node_state.reason] if earlier else [reason])
    if is_new:
        hook.node.update("State=DRAIN", f"Reason={reason}")
        replaced = f" (the reason was {node_state.reason!r})" if node_state.reason and not earlier else ""
        hook.log.warning(f"drained {hook.node.name}: {reason}{replaced}")


def _save(hook: Hook, earlier: Drain, found: Sequence[Finding], status: Status, reasons: Sequence[str]) -> None:
    """Saves the drain's record. For a new drain, it also tells the daemon."""
    drain = Drain(
        tuple(dict.fromkeys([*earlier.findings, *found])),
        tuple(dict.fromkeys(found)),
        earlier.cards or tuple(Card.of(gpu) for gpu in status["gpus"] if gpu["uuid"]),
        tuple(dict.fromkeys(reasons)),
    )
    if not earlier.findings:
        hook.records.required_test.forget()
        incidents.begin(hook, found, status)
        hook.records.save_report(SlurmReport(drained_since=time.time(), boot_id=hook.records.boot_id))
    if drain != earlier:
        hook.records.save_drain(drain)


def _forget(hook: Hook) -> None:
    hook.records.forget_drain()
    hook.records.save_report(SlurmReport())
