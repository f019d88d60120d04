"""Values as they cross HTTP. No record, plan or folder goes to the server as itself: it could not be trusted."""

import base64
import dataclasses
from collections.abc import Mapping, Set
from datetime import datetime
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from gpufleet.bundles.packing import Packed
from gpufleet.records.base import Value
from gpufleet.spec.model import MASK, Model

FRAMES = "application/x-ndjson"
"""A line of JSON each: `say`, `item` or nothing (a heartbeat), and lastly `result` or `error`."""
HEARTBEAT_SECONDS = 5.0
TUNNEL = "tunnel"
"""The path of the WebSocket that carries an SSH connection to a job."""
TUNNEL_PIECE_BYTES = 2**18


class RunReference(Value):
    """A run, which the server reads from its own records."""

    id: str
    version: int | None = None
    """Of a service: the version that is to be awaited or followed, if not the latest."""


class Submission(Value):
    """A configuration whose variables are filled in, and what its `files` and `repos` hold."""

    spec: dict[str, Any]
    packed: Packed = Packed()


class Planned(Value):
    """A step of a plan, and the ticket with which to approve it."""

    kind: str
    change: dict[str, Any]
    ticket: str


class Approval(Value):
    """A step of a plan, by its ticket. `manifest` names its files, which have been uploaded."""

    ticket: str
    manifest: str | None = None


def encode(value: Any, *, reveal: bool) -> Any:
    """Return JSON values. Without `reveal`, whatever may hold a secret is blank."""
    if isinstance(value, Model):
        # Only what was written, since which keys are set is part of a configuration's meaning.
        stored = value.model_dump(mode="json", exclude_unset=True, context={"secrets": "mask"})
        return value.to_stored() if reveal else _masked(stored)
    if (names := _field_names(value)) is not None:
        fields = {name: getattr(value, name) for name in names}
        return {
            name: item and "" if name.startswith("sealed_") and not reveal else encode(item, reveal=reveal)
            for name, item in fields.items()
        }
    if isinstance(value, Mapping):
        return {key: encode(item, reveal=reveal) for key, item in value.items()}
    if isinstance(value, list | tuple | Set | range):
        return [encode(item, reveal=reveal) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime):
        return (value if value.tzinfo else value.astimezone()).isoformat()
    return value if value is None or isinstance(value, str | int | float) else to_jsonable_python(value)


def _field_names(value: Any) -> list[str] | None:
    if isinstance(value, BaseModel):
        return list(type(value).model_fields)
    return [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else None


def _masked(stored: Any, key: str = "") -> Any:
    if isinstance(stored, list):
        return [_masked(item, key) for item in stored]
    if not isinstance(stored, dict):
        return stored
    return {
        name: MASK if key in ("env", "args") or (key, name) == ("headers", "value") else _masked(item, name)
        for name, item in stored.items()
    }
