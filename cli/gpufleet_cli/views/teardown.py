from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text

from gpufleet.records.guard import GuardRecord
from gpufleet_cli.terminal import plain
from gpufleet_control.reports.units import ago
from gpufleet_control.teardown.status import TimerStatus, WatcherStatus
from gpufleet_providers.steps.guards import describe_timer


def guards_view(watcher: WatcherStatus, timers: Sequence[TimerStatus]) -> RenderableType:
    resting = "starts when there is something to watch" if watcher.enabled else "off (GPUFLEET_WATCH)"
    lines: list[RenderableType] = [_heading("Watcher", plain("running" if watcher.running else resting))]
    if watcher.problem:
        lines.append(_detail(watcher.problem, "yellow"))
    for timer in timers:
        state = plain("not a guard", "red") if timer.problem else plain("guarding", "green")
        lines += [_heading(timer.description[0].upper() + timer.description[1:], state), *_details(timer)]
    if not timers:
        lines.append(_heading("Timers", plain("none. Add one with `gpufleet teardown install`.")))
    return Group(*lines)


def guards_json(watcher: WatcherStatus, timers: Sequence[TimerStatus]) -> dict[str, Any]:
    shown = {"scheduler", "every_seconds", "job", "host", "proved_at", "proved_accounts"}
    return {
        "watcher": asdict(watcher),
        "timers": [
            {
                "name": timer.record.id,
                **timer.record.model_dump(include=shown),
                "guarding": timer.problem is None,
                "problem": timer.problem,
                "log": str(timer.log) if timer.log else None,
            }
            for timer in timers
        ],
    }


def installed_line(timer: GuardRecord) -> str:
    accounts = ", ".join(timer.proved_accounts)
    proof = f" With its own credentials it has listed the machines of {accounts}." if accounts else ""
    return f"Installed {describe_timer(timer)}.{proof}"


def _details(timer: TimerStatus) -> Iterator[RenderableType]:
    record = timer.record
    if timer.problem:
        yield _detail(timer.problem, "yellow")
    if record.job:
        yield _detail(f"Declared by the TeardownJob {record.job}")
    if record.proved_at:
        yield _detail(f"Proved {ago(record.proved_at)}: {', '.join(record.proved_accounts) or 'no backend'}")
    if timer.log:
        yield _detail(f"Log: {timer.log}", "dim")


def _heading(subject: str, state: Text) -> Text:
    return Text.assemble(plain(f"{subject}: ", "bold"), state)


def _detail(text: str, style: str = "") -> RenderableType:
    return Padding(plain(text, style), (0, 0, 0, 2), expand=False)
