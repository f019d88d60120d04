from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Group, RenderableType
from rich.text import Text

from gpufleet.planning.descriptions import describe_rental
from gpufleet.planning.presets.proposals import trial_json
from gpufleet.planning.presets.terms import Durations
from gpufleet.records.preset import PresetRecord, Trial
from gpufleet.spec.presets import PresetSpec
from gpufleet.spec.values import format_duration
from gpufleet_cli.terminal import plain, table
from gpufleet_cli.views.offers import offer_json, offers_table
from gpufleet_cli.views.plans import fact_grid, indented
from gpufleet_control.reports.units import ago

if TYPE_CHECKING:
    from gpufleet_control.presets.plans import SearchPlan

_FIGURES = ("TTFT", "TOKENS/S", "$/M TOKENS")
_STYLES = {"passed": "green", "done": "green", "missed": "yellow", "failed": "red", "running": "cyan"}


def search_view(project: str, plan: "SearchPlan", *, keeps_service: bool) -> RenderableType:
    title = (
        f"~ preset {plan.resumes.name}" if plan.resumes else f"+ preset {plan.spec.name or plan.spec.source}"
    )
    rows = [("Project", project), *_facts(plan)]
    if keeps_service:
        rows.append(
            ("Afterwards", "the best keeps serving until you stop it, at further cost if it is rented")
        )
    rows += [("Warning", warning) for warning in plan.warnings]
    return Group(
        Text.assemble(plain(title, "bold green"), " (resume)" if plan.resumes else " (create)"),
        fact_grid(rows),
        *([indented(offers_table(plan.change.offers))] if plan.change.rentals else []),
        plain(_price_line(plan), "bold"),
    )


def search_json(project: str, plan: "SearchPlan") -> dict[str, Any]:
    change, price = plan.change, round(plan.change.price_change, 4)
    entry = {
        "type": "preset",
        "name": plan.spec.name,
        "action": "create",
        "price_change": price,
        "most_cost": round(plan.most_cost, 2),
        "hardware": plan.hardware.model_dump(),
        "rents": [instance.name for instance in change.rentals],
        "offers": [offer_json(offer) for offer in change.offers if change.rentals],
        "teardown": change.outlook.text if change.outlook else None,
        "warnings": plan.warnings,
        "problem": None,
    }
    return {"project": project, "price_change": price, "changes": [entry]}


def _facts(plan: "SearchPlan") -> Iterator[tuple[str, str]]:
    spec, change = plan.spec, plan.change
    yield "Model", spec.source + (", which may be quantised" if spec.allows_variants else "")
    shape = f"{spec.input_tokens} tokens in and {spec.output_tokens} out"
    yield "Workload", f"{spec.concurrency} at once, {f'from {spec.dataset}' if spec.dataset else shape}"
    yield "Limits", f"first token within {spec.max_ttft} ms, a context of {spec.min_context_length} tokens"
    yield "Trials", f"{plan.trials_left}, of at most {format_duration(Durations.of(spec).trial)} each"
    if spec.agent:
        yield "Agent", f"runs on this machine: {spec.agent.command}"
    for space in plan.spaces[: 1 if spec.agent else None] if spec.baseline or not spec.agent else ():
        where = space.image or change.image or "a plain process"
        yield "Baseline" if spec.agent else "Searches", f"{space.framework} ({where})"
    if spec.env:
        yield "Variables", ", ".join(spec.env)
    yield "Hardware", plan.hardware.description
    yield (
        "Runs on",
        f"a new machine. {describe_rental(change.offers)}" if change.rentals else plan.instance.label,
    )
    if change.rentals and change.outlook:
        yield "Teardown", change.outlook.text


def _price_line(plan: "SearchPlan") -> str:
    longest = format_duration(plan.longest_seconds)
    if plan.ceiling is None:
        return f"Price: nothing is rented. The search takes at most {longest}"
    stays = plan.change.rentals and Durations.of(plan.spec).idle is None
    return (
        f"Price: {'up to ' * bool(plan.change.rentals)}${plan.ceiling.price:.2f}/h. "
        f"The search costs at most ${plan.most_cost:.2f}, if it takes all of its {longest}"
        + (", and the machine then stays and bills" if stays else "")
    )


def presets_view(presets: Sequence[PresetRecord], *, verbose: bool) -> RenderableType:
    if not presets:
        return plain("No presets. `gpufleet preset create -f FILE` tunes a model server.")
    rows: list[tuple[str | Text, ...]] = []
    for preset in presets:
        spec = PresetSpec.from_stored(preset.setup.configuration)
        progress = f"{len(preset.concluded)}/{spec.trials}"
        more = [preset.setup.hardware.description, preset.user, preset.message] if verbose else []
        status, created = _status(preset.status), ago(preset.created_at)
        rows.append(
            (preset.id, preset.name, spec.source, status, progress, *_figures(preset.best), created, *more)
        )
    headings = ["ID", "NAME", "MODEL", "STATUS", "TRIALS", *_FIGURES, "CREATED"]
    return table([*headings, *(["HARDWARE", "USER", "MESSAGE"] if verbose else [])], rows, right=_FIGURES)


def trials_view(preset: PresetRecord) -> RenderableType:
    best = preset.best
    rows = [
        (
            str(trial.number),
            _status(trial.status, " (best)" * (trial == best)),
            *_figures(trial),
            _summary(trial),
        )
        for trial in preset.trials
    ]
    return table(["TRIAL", "STATUS", *_FIGURES, "CANDIDATE"], rows, right=_FIGURES)


def preset_json(preset: PresetRecord) -> dict[str, Any]:
    return {
        **preset.model_dump(mode="json", include={"id", "name", "user", "created_at", "status", "message"}),
        "configuration": preset.setup.configuration,
        "hardware": preset.setup.hardware.model_dump(),
        "best": trial_json(preset.best) if preset.best else None,
        "trials": list(map(trial_json, preset.trials)),
    }


def trial_start(trial: Trial) -> str:
    return f"Trial {trial.number}: {_summary(trial)}"


def trial_end(trial: Trial, tail_lines: int = 40) -> str:
    ttft, speed, price = _figures(trial)
    cost = "" if price == "-" else f", {price} a million tokens"
    figures = f": {speed} tokens/s, first token in {ttft}{cost}" if trial.measurement else ""
    tail = (f"  | {line}" for line in trial.log_tail.splitlines()[-tail_lines:])
    return "\n".join([f"Trial {trial.number} {trial.status}{figures}. {trial.problem or ''}".strip(), *tail])


def _summary(trial: Trial) -> str:
    candidate = trial.candidate
    if candidate is None:
        return "-"
    return f"{candidate.framework or 'agent'}, {candidate.note or candidate.commands[-1][:80]}"


def _figures(trial: Trial | None) -> tuple[str, str, str]:
    if trial is None or trial.measurement is None:
        return "-", "-", "-"
    dollars = trial.dollars_per_million_tokens
    price = "-" if dollars is None else f"${dollars:.{3 if dollars < 1 else 2}f}"
    return f"{trial.measurement.ttft_ms:.0f} ms", f"{trial.speed:.1f}", price


def _status(status: str, remark: str = "") -> Text:
    return plain(status + remark, _STYLES.get(status, ""))
