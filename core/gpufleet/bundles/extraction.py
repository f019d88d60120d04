"""Unpacking what a job has made. Its names and links are not to be trusted."""

import errno
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from gpufleet.agent.transfer.tar_stream import END, PIECE_BYTES, open_stream
from gpufleet.errors import GpufleetError

_BAD_NAME = (errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.EILSEQ)


def extract(pieces: Iterable[bytes], target: Path) -> list[str]:
    """Create `target` from a tar file whose first member is its root, if there is one. Returns notes.

    Links are made last, so nothing is ever written through one.
    """
    rest = _ending_properly(pieces, target)
    first = next(rest, None)
    if first is None:
        return []
    target.parent.mkdir(parents=True, exist_ok=True)
    extraction = _Extraction(target)
    try:
        with open_stream(chain([first], rest)) as archive:
            while member := archive.next():
                extraction.take(archive, member)
                archive.members.clear()  # type: ignore[attr-defined]
    except (tarfile.TarError, ValueError) as error:  # A name with a zero byte gives the second.
        raise GpufleetError(
            f"The copy of {target.name} was cut short or damaged ({error}). Try again."
        ) from None
    for _ in rest:  # Only the end of the stream tells a whole copy from one cut between two files.
        pass
    return extraction.finish()


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """Yield a path to build something at, on the file system where it will stay."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".gpufleet-") as scratch:
        yield Path(scratch, "draft")


def move_over(source: Path, target: Path) -> None:
    """Merge folders and replace files. A link that is in the way is replaced, not followed."""
    is_folder = source.is_dir() and not source.is_symlink()
    if target.is_symlink():
        target.unlink()
    if target.exists() and target.is_dir() != is_folder:
        raise GpufleetError(
            f"{target} is in the way of a {'folder' if is_folder else 'file'}. Move it, or copy elsewhere."
        )
    if is_folder and target.exists():
        for child in list(source.iterdir()):
            move_over(child, target / child.name)
    else:
        source.replace(target)


def _ending_properly(pieces: Iterable[bytes], target: Path) -> Iterator[bytes]:
    """tarfile takes anything that is not a header for the end, such as an engine's error message."""
    tail = b""
    for piece in pieces:
        tail = (tail + piece[-len(END) :])[-len(END) :]
        yield piece
    if tail not in (b"", END):
        raise GpufleetError(f"The copy of {target.name} was cut short. Try again.")


class _Extraction:
    def __init__(self, target: Path) -> None:
        self._target = target
        self._root: list[str] | None = None
        self._links: dict[Path, str] = {}
        self._notes: list[str] = []

    def take(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        if self._root is None:
            self._root = _parts(member.name)
        path = self._place(member.name)
        if path is None:
            self._leave_out(member.name, "its name leads out of the folder")
            return
        try:
            self._create(archive, member, path)
        except OSError as error:
            # Such as two names that differ only in case, on macOS. Trying again would never help.
            if error.errno not in _BAD_NAME:
                raise
            self._leave_out(path, f"this machine cannot store it under that name ({error.strerror})")

    def finish(self) -> list[str]:
        made = []
        for path, text in self._links.items():
            try:
                path.symlink_to(text)
                made.append(path)
            except (OSError, ValueError) as error:
                if isinstance(error, OSError) and error.errno not in (*_BAD_NAME, errno.ENOENT):
                    raise
                self._leave_out(path, "it is a link with no name or target that can be stored")
        # Only with all in place can it be told where a link through other links ends.
        root = os.path.join(os.path.realpath(self._target.parent), self._target.name)
        for path in [path for path in made if not Path(os.path.realpath(path)).is_relative_to(root)]:
            path.unlink()
            self._leave_out(path, f"it is a link to {self._links[path]}, outside the folder")
        more = [f"{len(self._notes) - 10} more were left out."] if len(self._notes) > 10 else []
        return self._notes[:10] + more

    def _create(self, archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if member.isdir():
            path.mkdir(member.mode & 0o777 | 0o700, exist_ok=True)
        elif member.issym():
            self._links[path] = member.linkname
        elif member.islnk():
            original = self._place(member.linkname)
            if original and original != path and original.is_file():
                shutil.copy2(original, path)
            else:
                self._leave_out(path, "it is a hard link to a file outside the folder")
        elif member.isreg() and (content := archive.extractfile(member)):
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, member.mode & 0o777 | 0o600)
            with open(descriptor, "wb") as file:
                shutil.copyfileobj(content, file, PIECE_BYTES)
                file.flush()
                with suppress(OverflowError):
                    os.utime(descriptor, (member.mtime, member.mtime))

    def _place(self, name: str) -> Path | None:
        assert self._root is not None
        parts, depth = _parts(name), len(self._root)
        inside = parts[:depth] == self._root and ".." not in parts[depth:]
        return self._target.joinpath(*parts[depth:]) if inside else None

    def _leave_out(self, name: Path | str, why: str) -> None:
        shown = name.relative_to(self._target) if isinstance(name, Path) else name
        self._notes.append(f"{str(shown)!r} was left out: {why}.")


def _parts(name: str) -> list[str]:
    return [part for part in name.split("/") if part not in ("", ".")]
