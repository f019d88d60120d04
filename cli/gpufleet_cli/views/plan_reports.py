"""A plan for other programs: as JSON, and as Markdown for a pull request."""

import math
import re
from collections import Counter
from dataclasses import asdict
from typing import Any

from gpufleet_cli.terminal import plain, rendered
from gpufleet_cli.views.offers import offer_json
from gpufleet_cli.views.plan_facts import warnings_of
from gpufleet_cli.views.plans import ACTIONS, plan_view, price_line
from gpufleet_control.changes import Change, RunChange
from gpufleet_control.folders.pruning import Removal
from gpufleet_control.plans.reviews import Review

# Together they stay below the 65,536 characters that GitHub allows a comment.
_ROWS = 100
_PROBLEM_CHARACTERS = 5_000
_DETAIL_CHARACTERS = 35_000


def plan_json(review: Review) -> dict[str, Any]:
    return {
        "project": review.project,
        "folders": [str(folder.id) for folder in review.folders],
        "has_changes": review.acts,
        "price_change": round(review.price_change, 4),
        "most_added": round(review.most_added, 4) if math.isfinite(review.most_added) else None,
        "changes": [*map(_change_json, review.changes), *map(_removal_json, review.removals)],
        "drift": None if review.drift is None else [asdict(each) for each in review.drift],
        "warnings": review.warnings,
        "problems": review.problems,
    }


def plan_markdown(review: Review, *, verbose: bool) -> str:
    """Whatever a user, a host or a cloud wrote is inside code, where it cannot link, mention or command."""
    rows = [
        (c.action, str(c.spec.type), c.name, c.price_change) for c in review.changes if c.action != "none"
    ]
    rows += [(r.action, r.type, r.name, r.price_change) for r in review.removals]
    # What is lost matters most, so it is never what the limit cuts off.
    rows.sort(key=lambda row: row[0] not in ("delete", "replace"))
    parts = [f"### gpufleet plan for {_code(review.project)}", f"**{_headline(review)}**"]
    if review.problems:
        parts.append(_block("\n".join(review.problems), _PROBLEM_CHARACTERS))
    if rows:
        table = ["| Action | Type | Name | Dollars per hour |", "| --- | --- | --- | ---: |"]
        for action, kind, name, price in rows[:_ROWS]:
            table.append(f"| {ACTIONS[action][2]} | {kind} | {_code(name)} | {_signed(price)} |")
        table += [f"| and {len(rows) - _ROWS} more | | | |"] if rows[_ROWS:] else []
        parts.append("\n".join(table))
    if review.acts and not review.problems:
        parts.append(price_line(review).replace("$", "\\$"))  # Two of them would enclose a formula.
    details = _block(rendered(plan_view(review, verbose=verbose)), _DETAIL_CHARACTERS)
    parts += [f"<details{' open' * bool(review.drift)}><summary>Details</summary>", details, "</details>"]
    return "\n\n".join(parts)


def _headline(review: Review) -> str:
    if review.problems:
        return "It cannot be applied."
    counts = Counter([*(change.action for change in review.changes), *(r.action for r in review.removals)])
    steps = [
        f"{counts[action]} to {action}"
        for action in ("create", "update", "replace", "delete")
        if counts[action]
    ]
    warnings = len(review.warnings) + sum(len(warnings_of(change)) for change in review.changes)
    notes = [f"{warnings} warning{'s' * (warnings > 1)}"] if warnings else []
    notes += [f"{len(review.drift)} drifted"] if review.drift else []
    return "; ".join([", ".join(steps) or "No change", *notes]) + "."


def _signed(price: float) -> str:
    return f"{price:+.{2 if abs(price) >= 0.1 else 3}f}" if price else ""


def _code(name: str) -> str:
    return "`" + re.sub(r"[^A-Za-z0-9_.-]", "?", name[:100]) + "`"


def _block(text: str, limit: int) -> str:
    # Lines are indented as well, so that no reader that misses the fence takes one for a command.
    lines = "\n".join(f" {line}".rstrip() for line in plain(text).plain.splitlines())
    lines = re.sub(r"`{3,}", lambda run: "'" * len(run[0]), lines)
    cut = "\n (Cut short. `gpufleet preview` shows the rest.)" if len(lines) > limit else ""
    return f"```text\n{lines[:limit]}{cut}\n```"


def _change_json(change: Change) -> dict[str, Any]:
    return {
        **_entry(change.spec.type, change.name, change.action, change.price_change),
        "rents": [instance.name for instance in change.rentals],
        "offers": [offer_json(offer) for offer in change.offers],
        "teardown": change.outlook.text if change.outlook else None,
        "warnings": warnings_of(change),
        "problem": change.problem,
        "downtime": change.service.downtime if isinstance(change, RunChange) and change.service else None,
    }


def _removal_json(removal: Removal) -> dict[str, Any]:
    entry = _entry(removal.type, removal.name, removal.action, removal.price_change)
    return {**entry, "warnings": [removal.kept] if removal.kept else []}


def _entry(kind: str, name: str, action: str, price_change: float) -> dict[str, Any]:
    """Every entry has every key."""
    return {
        "type": kind,
        "name": name,
        "action": action,
        "price_change": round(price_change, 4),
        **{key: [] for key in ("rents", "offers", "warnings")},
        **dict.fromkeys(("teardown", "problem", "downtime")),
    }
