"""A plan as text, and the question that follows it."""

from collections.abc import Iterable, Iterator

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gpufleet_cli.terminal import plain
from gpufleet_cli.views.offers import offers_table
from gpufleet_cli.views.plan_facts import details, facts, warnings_of
from gpufleet_control.changes import RunChange
from gpufleet_control.plans.reviews import Review

ACTIONS = {
    "create": ("+", "green", "create"),
    "update": ("~", "yellow", "update"),
    "replace": ("±", "yellow", "stop and replace"),
    "delete": ("-", "red", "delete"),
    "keep": ("!", "yellow", "not pruned"),
    "none": ("=", "dim", "no change"),
}


def plan_view(review: Review, *, verbose: bool) -> RenderableType:
    return Group(*_parts(review, verbose))


def question(review: Review) -> str:
    changes = review.changes
    count = sum(len(change.rentals) for change in changes)
    steps = [f"rent {count} machine{'s' * (count > 1)}"] if count else []
    if review.deletions:
        steps.append("delete " + ", ".join(f"{each.type} {each.name}" for each in review.deletions))
    text = " and ".join([*steps, "apply"])
    if down := [c.name for c in changes if isinstance(c, RunChange) and c.service and c.service.downtime]:
        text += f", and accept downtime of {', '.join(down)}"
    return f"{text[0].upper()}{text[1:]}?"


def price_line(review: Review) -> str:
    changes, delta = review.changes, review.price_change
    offers = [instance.offer for change in changes for instance in change.rentals if instance.offer]
    if not offers and delta > 0:
        return f"Price: ${delta:.3f}/h more, for storage"
    if not offers and delta < 0:
        return f"Price: ${-delta:.{2 if delta <= -0.1 else 3}f}/h less"
    if not offers and any(isinstance(c, RunChange) and c.waits and c.run.ceiling for c in changes):
        return "Price: nothing now; a machine may be rented when a waiting run starts"
    if not offers and any(isinstance(c, RunChange) and c.service and c.offers for c in changes):
        return "Price: nothing now; machines may be rented as the service needs replicas"
    if not offers:
        return "Price: nothing new is rented"
    minimum = sum(offer.minimum_charge for offer in offers)
    return f"Price: ${abs(delta):.2f}/h {'less' if delta < 0 else 'more'}, with a minimum charge of ${minimum:.2f}"


def _parts(review: Review, verbose: bool) -> Iterator[RenderableType]:
    for change in review.changes:
        rows = [("Project", review.project), *facts(change), *(details(change) if verbose else ())]
        rows += [("Teardown", change.outlook.text)] if change.outlook else []
        rows += [("Warning", warning) for warning in warnings_of(change)]
        yield from _entry(change.action, f"{change.spec.type} {change.name}", rows)
        if change.offers:
            yield indented(offers_table(change.offers))
    for removal in review.removals:
        rows = [("Dropped by", str(removal.folder))]
        rows.append(("Stays", removal.kept) if removal.kept else ("Effect", removal.effect))
        yield from _entry(removal.action, f"{removal.type} {removal.name}", rows)
    if review.drift is not None:
        yield Text("Drift", "bold yellow") if review.drift else Text("No drift\n", "dim")
    if review.drift:
        yield fact_grid((f"{each.type} {each.name}", each.message) for each in review.drift)
    for warning in review.warnings:
        yield Text.assemble(("Warning: ", "yellow"), plain(warning))
    if not any(change.problem for change in review.changes):
        yield plain(price_line(review), "bold")
    if review.max_cost is not None and not review.problems:
        yield plain(f"At most ${review.most_added:.2f}/h is added, of the ${review.max_cost:.2f}/h allowed")


def _entry(action: str, subject: str, rows: Iterable[tuple[str, str]]) -> Iterator[RenderableType]:
    sign, style, words = ACTIONS[action]
    yield Text.assemble((f"{sign} {subject}", f"bold {style}"), f" ({words})")
    yield fact_grid(rows)


def fact_grid(rows: Iterable[tuple[str, str]]) -> RenderableType:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in rows:
        grid.add_row(plain(label, "yellow" if label == "Warning" else ""), plain(text))
    return indented(grid)


def indented(view: RenderableType) -> RenderableType:
    return Padding(view, (0, 0, 1, 2), expand=False)
