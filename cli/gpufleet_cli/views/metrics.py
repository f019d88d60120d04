from collections.abc import Sequence
from datetime import UTC, datetime
from statistics import fmean
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from gpufleet.planning.metrics import Curve, curves
from gpufleet.records.metrics import JobMetrics
from gpufleet_cli.terminal import out, plain, table
from gpufleet_control.reports.units import ago, roughly

_BARS = "▁▂▃▄▅▆▇█"
_ASCII_BARS = "_.:-=+*#"
_WIDEST = 60
_OTHER_COLUMNS = 54


def metrics_view(metrics: JobMetrics) -> RenderableType:
    found = curves(metrics)
    if not found:
        return plain(
            f"{metrics.job} has no metrics. {metrics.absence or 'Its host could read nothing of it.'}"
        )
    times = [sample.at for sample in metrics.samples]
    width = max(10, min(_WIDEST, out.width - _OTHER_COLUMNS))
    bars = _BARS if out.encoding.startswith("utf") else _ASCII_BARS
    rows: list[list[str | Text]] = []
    for curve in found:
        rows.append(
            [
                curve.quantity if curve.gpu is None else f"GPU {curve.gpu} {curve.quantity}",
                Text(sparkline(times, curve, width, bars), "cyan" if curve.gpu is None else "green"),
                "-" if curve.last is None else curve.describe(curve.last),
                curve.describe(curve.peak),
                curve.describe(curve.limit) if curve.limit and curve.unit != "%" else "",
            ]
        )
    span = f"{roughly(times[-1] - times[0])} up to {ago(datetime.fromtimestamp(times[-1], UTC))}"
    gpus = "".join(f", {metrics.gpu_names.count(name)}x {name}" for name in dict.fromkeys(metrics.gpu_names))
    blind = set(range(len(metrics.gpu_names))) - {curve.gpu for curve in found}
    notes = [
        plain(f"The host has no readings of GPU {', '.join(map(str, sorted(blind)))}.", "yellow")
    ] * bool(blind)
    headings = ["", "", "LAST", "PEAK", "OF"]
    return Group(
        plain(f"{metrics.job}{gpus}: {span}", "bold"), table(headings, rows, right=headings[2:]), *notes
    )


def sparkline(times: Sequence[float], curve: Curve, width: int, bars: str = _BARS) -> str:
    """Each character is the mean of an equal stretch of time, from 0 to the limit or else the peak."""
    width, start = min(width, len(times)), min(times)
    span = max(times) - start
    cells: list[list[float | None]] = [[] for _ in range(width)]
    for at, value in zip(times, curve.values, strict=True):
        cells[round((at - start) / span * (width - 1)) if span else 0].append(value)
    top = max(curve.peak, 0 if curve.gpu is None else curve.limit or 0) or 1
    line = ""
    for cell in cells:
        if known := [value for value in cell if value is not None]:
            line += bars[round(fmean(known) / top * (len(bars) - 1))]
        else:
            # A stretch without a sample is like the one before. One whose readings are unknown is blank.
            line += " " if cell else line[-1]
    return line


def metrics_json(metrics: JobMetrics) -> dict[str, Any]:
    return metrics.model_dump(mode="json")
