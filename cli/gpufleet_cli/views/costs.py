from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from gpufleet.planning.costs import CostLine
from gpufleet_cli.terminal import plain, table
from gpufleet_control.reports.costs import CostReport

_BAR_CELLS = 24


def costs_view(report: CostReport) -> RenderableType:
    period = f"since {report.since:%Y-%m-%d %H:%M} UTC"
    if not (report.lines or report.volumes):
        return Group(f"Nothing has been rented {period}.", *_budget_lines(report))
    widest = max((line.total for line in report.lines), default=0.0)
    rows = [
        (line.name, f"${line.used:.2f}", f"${line.idle:.2f}", f"${line.total:.2f}", _bar(line, widest))
        for line in report.lines
    ]
    rows += [
        (f"(volume {name})", "-", "-", f"${dollars:.2f}", Text()) for name, dollars in report.volumes.items()
    ]
    money = ("USED", "WASTE", "TOTAL")
    share = report.idle / report.total if report.total else 0
    return Group(
        table([report.grouping.upper(), *money, "█ used  ░ idle"], rows, right=money),
        "",
        plain(
            f"${report.total:.2f} {period}, of which ${report.idle:.2f} ({share:.0%}) was idle time.", "bold"
        ),
        f"Billing now: ${report.hourly:.2f}/h.",
        *_budget_lines(report),
    )


def costs_json(report: CostReport) -> dict[str, Any]:
    return {
        "by": report.grouping,
        "since": report.since,
        "total": round(report.total, 6),
        "idle": round(report.idle, 6),
        "per_hour_now": round(report.hourly, 6),
        "volumes": [{"name": name, "total": round(dollars, 6)} for name, dollars in report.volumes.items()],
        "budgets": [
            {
                "owner": use.owner,
                **use.budget.model_dump(),
                "per_hour_now": round(use.hourly, 6),
                "this_month": round(use.this_month, 6),
            }
            for use in report.budgets
        ],
        "lines": [
            {
                "name": line.name,
                "used": round(line.used, 6),
                "idle": round(line.idle, 6),
                "total": round(line.total, 6),
            }
            for line in report.lines
        ],
    }


def _budget_lines(report: CostReport) -> Iterator[str]:
    for use in report.budgets:
        limits = [
            (use.hourly, use.budget.per_hour, "an hour"),
            (use.this_month, use.budget.per_month, "this month"),
        ]
        if parts := [f"${spent:.2f} of ${limit:.2f} {period}" for spent, limit, period in limits if limit]:
            yield f"Budget of {use.owner}: {', '.join(parts)}."


def _bar(line: CostLine, widest: float) -> Text:
    used, whole = (
        round(_BAR_CELLS * dollars / widest) if widest else 0 for dollars in (line.used, line.total)
    )
    return Text.assemble(("█" * used, "green"), ("░" * (whole - used), "yellow"))
