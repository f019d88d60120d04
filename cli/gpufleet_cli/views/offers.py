from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from rich.table import Table

from gpufleet.errors import GpufleetError
from gpufleet.offers import Offer
from gpufleet.planning.capacity import Capacity
from gpufleet.planning.descriptions import describe_minimum
from gpufleet_cli.terminal import table
from gpufleet_control.reports.units import hourly

_FIELDS: dict[str, Callable[[Offer], str | int]] = {
    "gpu": lambda offer: offer.shape.gpu_name or "none",
    "backend": lambda offer: offer.backend,
    "region": lambda offer: offer.region,
    "count": lambda offer: offer.shape.gpu_count,
}


def offers_table(offers: Sequence[Offer]) -> Table:
    rows = [
        (
            offer.backend,
            offer.region,
            Capacity.of_shape(offer.shape).describe_gpus(),
            str(offer.shape.cpus),
            f"{offer.shape.memory_gb:.0f}GB",
            hourly(offer.price) + (" spot" if offer.spot else ""),
            describe_minimum(offer),
            "no quota" if offer.obstacle else "sold out" if offer.sold_out else str(offer.stock or "yes"),
            offer.instance_type,
        )
        for offer in offers
    ]
    headings = ["BACKEND", "REGION", "GPU", "CPU", "MEMORY", "PRICE", "MINIMUM", "STOCK", "TYPE"]
    return table(headings, rows, right=("CPU", "MEMORY", "PRICE"))


def offer_json(offer: Offer) -> dict[str, Any]:
    shown = offer.model_dump(exclude={"request", "boot_timeout_seconds", "tag_pattern"})
    return {**shown, "minimum_charge": round(offer.minimum_charge, 4)}


def group_fields(written: Sequence[str]) -> list[str]:
    fields = [field.strip() for text in written for field in text.split(",")]
    if unknown := [field for field in fields if field not in _FIELDS]:
        raise GpufleetError(f"Offers cannot be grouped by {unknown[0]!r}. Choose from {', '.join(_FIELDS)}.")
    return list(dict.fromkeys(fields))


def grouped(offers: Sequence[Offer], fields: Sequence[str]) -> list[dict[str, Any]]:
    groups: dict[tuple[str | int, ...], list[Offer]] = defaultdict(list)
    for offer in offers:
        groups[tuple(_FIELDS[field](offer) for field in fields)].append(offer)
    return [
        {
            **dict(zip(fields, key, strict=True)),
            "min_price": min(offer.price for offer in members),
            "max_price": max(offer.price for offer in members),
            "offers_in_stock": sum(not offer.sold_out for offer in members),
        }
        for key, members in groups.items()
    ]


def groups_table(offers: Sequence[Offer], fields: Sequence[str]) -> Table:
    rows = [
        [
            *(str(g[field]) for field in fields),
            hourly(g["min_price"]),
            hourly(g["max_price"]),
            str(g["offers_in_stock"]),
        ]
        for g in grouped(offers, fields)
    ]
    return table([*map(str.upper, fields), "FROM", "TO", "OFFERS IN STOCK"], rows)
