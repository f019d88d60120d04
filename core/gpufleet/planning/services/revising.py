"""What a step of steering makes of a service before it moves any replica."""

from collections.abc import Sequence
from datetime import datetime

from gpufleet.planning.services.outcomes import GIVEN_UP, describe_undoing, reviewed
from gpufleet.planning.services.rollouts import settled
from gpufleet.planning.services.scaling import rescaled
from gpufleet.records.run import RunRecord
from gpufleet.records.service import ServiceRecord
from gpufleet.records.traffic import Traffic


def revised(
    before: ServiceRecord,
    members: Sequence[RunRecord],
    replicas: Sequence[RunRecord],
    traffic: Traffic | None,
    now: datetime,
) -> tuple[ServiceRecord, list[tuple[str, str]]]:
    """Return the service reviewed, rescaled and settled, and the kind and text of each event in that."""
    checked = reviewed(before, members, now)
    undone = checked.version.number != before.version.number
    events = [("run.rollout", describe_undoing(before.version, checked.version))] if undone else []
    events += [("run.rollout", n.text) for n in checked.notes if GIVEN_UP in n.text and n not in before.notes]
    if checked.ending:
        return checked, events
    scaled = rescaled(checked, replicas, traffic, now)
    service = settled(scaled, replicas, now)
    events += [("run.scaled", note.text) for note in scaled.notes if note not in checked.notes]
    events += [("run.rollout", note.text) for note in service.notes if note not in scaled.notes]
    return service, events
