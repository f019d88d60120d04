"""The API's objects: what all of ours have in common, and single facts about pods and events."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from gpufleet.records.kubernetes import Namespace

Object = dict[str, Any]

CONTAINER = "job"
MANAGED = {"app.kubernetes.io/managed-by": "gpufleet"}
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
"""A field selector for pods."""


def own_metadata(name: str, namespace: Namespace, labels: Mapping[str, str] | None = None) -> Object:
    return {
        "name": name,
        "namespace": namespace.name,
        "labels": {**MANAGED, **(labels or {})},
        # Otherwise an update would last until a task has ended, or until a pod has asked for a claim.
        "annotations": {"pulumi.com/skipAwait": "true"},
    }


def annotations(pod: Object) -> dict[str, str]:
    return dict(pod["metadata"].get("annotations") or {})


def container_of(pod: Object) -> Object:
    return next(
        (each for each in pod["status"].get("containerStatuses", []) if each["name"] == CONTAINER), {}
    )


def has_ended(pod: Object) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def has_run(pod: Object) -> bool:
    container = container_of(pod)
    return bool(container.get("containerID") or container.get("lastState"))


def seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def event_time(event: Object) -> float:
    return seconds(
        event.get("lastTimestamp") or event.get("eventTime") or event["metadata"]["creationTimestamp"]
    )


def event_text(event: Object) -> str:
    """A failed probe is told with its URL, which may hold a key."""
    text = str(event.get("message", ""))
    return (
        re.sub(r'Get "http.*?": ', "", text) if event.get("reason") in ("Unhealthy", "ProbeWarning") else text
    )


def age(thing: Object, now: float) -> float:
    return now - seconds(thing["metadata"]["creationTimestamp"])


def last_exit(pod: Object) -> Object | None:
    container = container_of(pod)
    exits = (container.get(key, {}).get("terminated") for key in ("state", "lastState"))
    return next(filter(None, exits), None)


def condition(pod: Object, kind: str) -> Object:
    return next((each for each in pod["status"].get("conditions", []) if each["type"] == kind), {})
