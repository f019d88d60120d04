"""Telling a project's webhook, and noticing budgets that run out. Nothing else ever waits for either."""

import html
import os
import time
from contextlib import suppress
from datetime import timedelta

from gpufleet.errors import GpufleetError
from gpufleet.planning.budget import OVER_BUDGET
from gpufleet.records.base import utc_now
from gpufleet.records.event import SYSTEM, Delivery, Event
from gpufleet.store.project import Store
from gpufleet_control.reports.costs import budget_uses
from gpufleet_control.watcher.needs import has_announcements

GIVE_UP_AFTER = timedelta(hours=6)
BUDGET_MARKS = (1.0, 0.8)

_TIMEOUT_SECONDS = 5.0
_BACKOFF_SECONDS = (5, 15, 60, 300)
_WORTH_REPEATING = (408, 425, 429)


class _NotAccepted(GpufleetError):
    def __init__(self, why: str, *, final: bool = False) -> None:
        super().__init__(why)
        self.final = final


def announce(store: Store) -> list[str]:
    """Send, in order, the events that are due. Returns why some still wait."""
    outbox, deadline = store.events.outbox, time.monotonic() + _TIMEOUT_SECONDS
    # In a shared project, what a teammate has queued is left for a home that knows the webhook.
    if not has_announcements(store):
        return []
    with suppress(GpufleetError, OSError), store.locks.hold("the webhook", wait_seconds=0):
        for delivery in filter(None, map(outbox.get, outbox.keys())):
            if delivery.try_at > utc_now() or time.monotonic() > deadline:
                break
            try:
                _send(store, delivery.event)
            except _NotAccepted as refusal:
                if not (refusal.final or utc_now() > delivery.event.at + GIVE_UP_AFTER):
                    outbox.put(_postponed(delivery))
                    return [
                        f"The webhook was not told of {delivery.event.kind}, and is tried again. {refusal}"
                    ]
                store.notices.post(f"The webhook was never told this: {delivery.event.message} ({refusal})")
            outbox.remove(delivery.id)
    return []


def note_budgets(store: Store) -> None:
    """Record, once a month each, that a budget is nearly spent, is spent, or keeps a fleet from its size."""
    month = f"{utc_now():%Y-%m}"
    with suppress(GpufleetError, OSError):
        for use in budget_uses(store):
            kind, _, name = use.owner.partition(" ")
            limit = use.budget.per_month
            if limit and (mark := next((m for m in BUDGET_MARKS if use.this_month >= m * limit), None)):
                text = (
                    f"{kind.capitalize()} {name} has spent ${use.this_month:.2f} of its ${limit:.2f} a month"
                )
                store.events.record(f"{kind}.budget", name, text, by=SYSTEM, once=f"{month} {mark} {limit}")
        for fleet in store.fleets.all():
            if fleet.problem and OVER_BUDGET in fleet.problem:
                store.events.record("fleet.budget", fleet.id, fleet.problem, by=SYSTEM, once=month)


def _postponed(delivery: Delivery) -> Delivery:
    pause = timedelta(seconds=_BACKOFF_SECONDS[min(delivery.tries, len(_BACKOFF_SECONDS) - 1)])
    return delivery.but(tries=delivery.tries + 1, try_at=utc_now() + pause)


def _send(store: Store, event: Event) -> None:
    """No error of httpx is quoted, nor the answer's body: either may hold the URL, which is a secret."""
    import httpx

    webhook = store.settings().webhook
    if webhook is None:
        raise _NotAccepted("It has just been taken out of config.yml.")
    # Chat programs show `text`, and would read <...> in it as a mention or a link.
    text = html.escape(f"[{store.project}] {event.message}", quote=False)
    body = {
        "text": text,
        "project": store.project,
        "event": event.model_dump(mode="json", exclude={"format"}),
    }
    try:
        url, headers = webhook.expanded_url(os.environ), {"Idempotency-Key": event.id}
        with httpx.stream("POST", url, json=body, headers=headers, timeout=_TIMEOUT_SECONDS) as answer:
            status = answer.status_code
    except GpufleetError as error:
        raise _NotAccepted(str(error)) from None
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise _NotAccepted(f"It gave no answer: {type(error).__name__}.") from None
    if status >= 300:
        raise _NotAccepted(f"It answered {status}.", final=status < 500 and status not in _WORTH_REPEATING)
