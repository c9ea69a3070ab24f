"""How the daemon answers what `pause`, `resume`, `clear` and `probe` ask on its socket."""

from __future__ import annotations

from gpu_health import selection
from gpu_health.control.messages import Answer, Request
from gpu_health.model.facts import Facts
from gpu_health.monitor.monitor import Monitor
from gpu_health.outputs import status

_CHILDREN_END_WITHIN = 10.0


async def answer(monitor: Monitor, demo: bool, request: Request) -> Answer:
    if request["do"] == "probe":
        probed, snapshot = await monitor.probe(request["gpus"], request["claim"], request["deadline"])
        return {"outcomes": probed.outcomes, "held_by": probed.held_by, "status": status.document(snapshot, demo)}
    if request["do"] == "heed_qualify":
        return {"held_by": await monitor.let_go(_CHILDREN_END_WITHIN)}
    facts, names = monitor.refresh(), request.get("gpus", [])
    try:
        # A GPU that has not answered yet may turn out to be the one that a pause means.
        all_known = bool(facts.gpus) and all(gpu.poll for gpu in facts.gpus)
        addresses = _addresses(facts, names) if request["do"] == "clear" or all_known else []
    except LookupError as error:
        return {"error": str(error)}
    if request["do"] == "heed_pauses":
        return {"held_by": await monitor.let_go(_CHILDREN_END_WITHIN)}
    cleared, saved = await monitor.clear(addresses if names else None)
    gpus = (gpu for gpu in facts.gpus if not names or gpu.identity.address in addresses)
    results = [result.number for gpu in gpus for result in gpu.qualify_findings]
    return {"cleared": cleared, "saved": saved, "results": results}


def _addresses(facts: Facts, names: list[str]) -> list[str]:
    """Raises LookupError for a name that is no GPU's or MIG instance's."""
    instances = {mig.uuid.lower() for gpu in facts.gpus if gpu.poll for mig in gpu.poll.instances}
    of_gpus = [name for name in names if name.lower() not in instances]
    present = [gpu.identity for gpu in facts.gpus]
    absent = [card for card in facts.absent_cards if any(selection.matches(card, name) for name in of_gpus)]
    others = [name for name in of_gpus if not any(selection.matches(card, name) for card in absent)]
    return [gpu.address for gpu in (*selection.pick(present, others), *absent)]
