"""Replacing files in one step, so that nobody ever reads half of one."""

from __future__ import annotations

import os
from contextlib import contextmanager, suppress
from typing import Iterator


def replace_file(path: str, content: str | bytes, *, durable: bool = True) -> None:
    """Write a file that only the login may read. A power cut leaves a `durable` one whole.

    It is for one writer at a time: every try has the same draft, so a killed one leaves no secret behind for good.
    """
    with open(os.open(path + ".new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    os.replace(path + ".new", path)


@contextmanager
def drafting(path: str) -> Iterator[str]:
    """Yield an unused, hidden name beside a path. What is made there takes its place, unless that fails."""
    draft = os.path.join(os.path.dirname(path), f".gpufleet-{os.urandom(6).hex()}")
    try:
        yield draft
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise
