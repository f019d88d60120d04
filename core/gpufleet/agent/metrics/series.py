"""A job's samples, in a file that stays small however long the job runs."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import Any

from ..bootstrap import read_text
from ..private_files import replace_file

RECENT_SAMPLES = 180
OLDER_SAMPLES = 180
MAX_SAMPLES = 420


def read_series(job_folder: str, last: int | None = None) -> list[dict[str, Any]]:
    records = []
    for line in read_text(_path(job_folder)).splitlines()[-last if last else 0 :]:
        with suppress(ValueError):  # A line may be half written.
            records.append(json.loads(line))
    return records


def thinned(records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keep the recent samples, and of the others some that are evenly spread over the job's life."""
    older, recent = records[:-RECENT_SAMPLES], records[-RECENT_SAMPLES:]
    if len(older) <= OLDER_SAMPLES:
        return records
    start = min(record["at"] for record in older)
    width = (max(record["at"] for record in older) - start) / (OLDER_SAMPLES - 1) or 1
    firsts: dict[int, dict[str, Any]] = {}
    for record in older:
        firsts.setdefault(int((record["at"] - start) / width), record)
    return [*firsts.values(), *recent]


class SeriesWriter:
    def __init__(self, job_folder: str) -> None:
        self._folder = job_folder
        self._count = len(read_series(job_folder))

    def add(self, record: dict[str, Any]) -> None:
        path = _path(self._folder)
        with open(path, "a") as file:
            file.write(_line(record))
        self._count += 1
        if self._count >= MAX_SAMPLES:
            kept = thinned(read_series(self._folder))
            replace_file(path, "".join(map(_line, kept)), durable=False)
            self._count = len(kept)


def _line(record: dict[str, Any]) -> str:
    return json.dumps(record, separators=(",", ":")) + "\n"


def _path(job_folder: str) -> str:
    return os.path.join(job_folder, "metrics")
