"""A plan goes to its client sealed, so that what comes back to be applied is what the server itself planned."""

import hashlib
import re
import time
from dataclasses import replace
from typing import Any

from gpufleet.bundles.keeping import name_manifest, share
from gpufleet.bundles.packing import Bundle, Packed
from gpufleet.errors import GpufleetError
from gpufleet.spec.loading import parse_configuration
from gpufleet.store.project import Store
from gpufleet_control.changes import Change, Request
from gpufleet_control.inputs import applicable
from gpufleet_control.remote.operations import decode_change
from gpufleet_control.remote.wire import Approval, Planned, Submission, encode
from gpufleet_control.teams.permissions import permitted
from gpufleet_control.teams.uploads import uploaded
from gpufleet_providers.steps.context import Context

LIFE_SECONDS = 3 * 3600
"""Longer than the fleets of one `apply` take to boot, as its runs are submitted after them."""


def request_for(context: Context, submission: Submission) -> Request:
    """Check a configuration as if it had come from a file. No variable or path in it is looked up here."""
    spec = permitted(context, applicable(parse_configuration(submission.spec)))
    return Request(spec, _owned(context.store, submission.packed))


def issue(store: Store, change: Change) -> Planned:
    kind = type(change).__name__
    content = {
        "holder": _holder(store),
        "at": time.time(),
        "kind": kind,
        "change": encode(change, reveal=True),
    }
    return Planned(kind=kind, change=encode(change, reveal=False), ticket=store.keys.seal({"plan": content}))


def redeem(context: Context, approval: Approval) -> Change:
    store = context.store
    content = _opened(store, approval.ticket)
    if content["holder"] != _holder(store):
        raise GpufleetError("That plan was made for another user or role. Apply again.")
    if time.time() - content["at"] > LIFE_SECONDS:
        raise GpufleetError(f"That plan is more than {LIFE_SECONDS // 3600} hours old. Apply again.")
    change = decode_change(content["kind"], content["change"])
    permitted(context, change.spec)  # The rules, or the fleet that it replaces, may have changed.
    bundle: Bundle | None = getattr(change, "bundle", None)
    if bundle and not change.problem:
        parcel = uploaded(store, approval.manifest or "")
        name_manifest(store, bundle.id, parcel.read(parcel.manifest))
        share(store, bundle.id, context.say)
    return change


def _holder(store: Store) -> list[str]:
    return [store.user, store.role]


def _opened(store: Store, ticket: str) -> dict[str, Any]:
    try:
        return dict(store.keys.unseal(ticket)["plan"])
    except (GpufleetError, KeyError, TypeError, ValueError):
        raise GpufleetError("That is not a ticket of this project. `plan` gives one.") from None


def _owned(store: Store, packed: Packed) -> Packed:
    """The id is only the client's word, so each user's are kept apart: none can put files in another's run."""
    if packed.id is None:
        return packed
    if not re.fullmatch(r"[0-9a-f]{64}", packed.id):
        raise GpufleetError("The id of a run's files is a SHA-256 digest.")
    return replace(packed, id=f"{packed.id}-{hashlib.sha256(store.user.encode()).hexdigest()[:24]}")
