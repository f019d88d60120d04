"""Writing files so that a crash leaves the old content or the new, never a part."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from gpufleet.errors import GpufleetError

_PRIVATE = 0o600
"""The mode that a draft is made with."""


def private_folder(path: Path) -> Path:
    """Make a folder, and any missing parents, that only this user can enter."""
    if not path.is_dir():
        private_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
    return path


def write_file(path: Path, content: bytes, *, replace: bool = True, mode: int = _PRIVATE) -> None:
    """Without `replace`, the first of several writers wins."""
    descriptor, draft = tempfile.mkstemp(dir=private_folder(path.parent), prefix=".draft-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            if mode != _PRIVATE:
                os.fchmod(descriptor, mode)
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        if replace:
            os.replace(draft, path)
        else:
            os.link(draft, path)
        _sync_folder(path.parent)
    except FileExistsError:
        pass
    finally:
        Path(draft).unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    """Until its folder is on disk, a power cut can undo a rename, and so lose an order that has been sent."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some file systems cannot sync a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_word(path: Path) -> str:
    """Return a file's one value, which somebody may have put back by hand."""
    from gpufleet.spec.text import Unreadable, read_text

    try:
        return read_text(path).strip()
    except Unreadable as error:
        raise GpufleetError(error.problem.describe(path)) from None


def read_key(path: Path) -> str:
    if not (key := read_word(path)):
        raise GpufleetError(f"{path} is empty. Restore the original file.")
    return key


def names_in(folder: Path, suffix: str) -> list[str]:
    """Return the sorted names, less the suffix, of a folder's files. A missing folder has none."""
    try:
        names = os.listdir(folder)
    except FileNotFoundError:
        return []
    return sorted(n.removesuffix(suffix) for n in names if n.endswith(suffix) and not n.startswith("."))
