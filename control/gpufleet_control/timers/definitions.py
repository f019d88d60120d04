"""The files from which a scheduler reads its jobs."""

from collections.abc import Mapping
from pathlib import Path

from gpufleet.store.files import write_file


def are_current(folder: Path, files: Mapping[str, str]) -> bool:
    return all(
        (folder / name).exists() and (folder / name).read_bytes() == text.encode()
        for name, text in files.items()
    )


def write(folder: Path, files: Mapping[str, str]) -> None:
    """Replace each file in one step, so that a working timer is never left with half a definition."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        # launchd refuses a file that the group can write, which a umask of 002 would make.
        write_file(folder / name, text.encode(), mode=0o644)
