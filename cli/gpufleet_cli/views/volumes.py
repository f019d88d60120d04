from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Group, RenderableType

from gpufleet.records.volume import VolumeRecord
from gpufleet.spec.values import format_duration
from gpufleet_cli.terminal import plain, table
from gpufleet_control.changes import VolumeChange
from gpufleet_control.infrastructure.volumes import VolumeListing
from gpufleet_control.reports.units import ago, ahead

_HEADINGS = ("NAME", "BACKEND", "SIZE", "PRICE", "STATUS", "USED BY", "CLEANUP")
_VERBOSE_HEADINGS = ("ID", "STACK", "CREATED")


def volumes_view(listings: Sequence[VolumeListing], *, verbose: bool) -> RenderableType:
    if not listings:
        return "No volumes. Apply a `type: volume` file to make one."
    headings = _HEADINGS + (_VERBOSE_HEADINGS if verbose else ())
    volumes = [listing.volume for listing in listings]
    return Group(
        table(headings, [_row(listing)[: len(headings)] for listing in listings]),
        *(plain(f"{volume.name}: {volume.problem}", "yellow") for volume in volumes if volume.problem),
    )


def volume_json(listing: VolumeListing) -> dict[str, Any]:
    volume = listing.volume
    return {
        "name": volume.name,
        "backend": volume.backend,
        "region": volume.region,
        "size_gb": volume.size_gb,
        "status": volume.phase,
        "volume_id": volume.disk_id,
        "adopted": volume.adopted,
        "price": round(volume.price, 6),
        "monthly_price": volume.monthly_price,
        "instance": listing.instance,
        "used_by": listing.used_by,
        "created_at": volume.created_at,
        "last_used_at": volume.last_used_at,
        "cleanup_at": listing.cleanup_at,
        "stack": volume.stack,
        "problem": volume.problem,
    }


def volume_facts(change: VolumeChange) -> Iterator[tuple[str, str]]:
    volume, cleanup = change.volume, change.spec.auto_cleanup_duration
    yield "Size", f"{volume.size_gb:g} GB on {volume.place}"
    if change.changed_keys:
        yield "Changes", ", ".join(change.changed_keys)
    if volume.adopted:
        yield "Adopts", f"{change.spec.adopts}, which gpufleet never deletes"
        return
    if volume.monthly_price:
        yield "Price", f"{_monthly(volume)}, attached or not"
    yield (
        "Cleanup",
        f"it is deleted, with its data, after {format_duration(cleanup)} unused"
        if isinstance(cleanup, int)
        else f"none: it stays until `gpufleet volume delete {volume.name}`",
    )


def _row(listing: VolumeListing) -> list[str]:
    volume, cleanup = listing.volume, listing.volume.spec.auto_cleanup_duration
    when_unused = f"{format_duration(cleanup)} after use" if isinstance(cleanup, int) else "-"
    return [
        volume.name,
        f"{volume.backend} ({volume.region})" if volume.region else volume.backend,
        f"{volume.size_gb:g} GB",
        "adopted" if volume.adopted else _monthly(volume) if volume.price else "-",
        f"attached to {listing.instance}" if listing.instance else volume.phase,
        ", ".join(listing.used_by) or "-",
        ahead(listing.cleanup_at) if listing.cleanup_at else when_unused,
        volume.disk_id or "-",
        volume.stack or "-",
        ago(volume.created_at),
    ]


def _monthly(volume: VolumeRecord) -> str:
    return f"${volume.monthly_price:.2f}/month"
