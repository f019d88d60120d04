"""Times and prices, as both the CLI and the dashboard word them."""

from datetime import UTC, datetime

_UNITS = (("d", 86400), ("h", 3600), ("m", 60))


def roughly(seconds: float) -> str:
    return next(
        (f"{int(seconds // size)}{unit}" for unit, size in _UNITS if seconds >= 2 * size), f"{seconds:.0f}s"
    )


def ago(moment: datetime) -> str:
    return f"{roughly(max(0.0, (datetime.now(UTC) - moment).total_seconds()))} ago"


def ahead(moment: datetime) -> str:
    seconds = (moment - datetime.now(UTC)).total_seconds()
    return f"in {roughly(seconds)}" if seconds > 0 else "due now"


def hourly(price: float) -> str:
    return f"${price:.{3 if abs(price) < 0.1 else 2}f}/h" if price else "-"
