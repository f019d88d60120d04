"""The user's own ~/.ssh: which hosts it knows, and the one line that we may be allowed to add to it."""

import base64
import codecs
import glob
import hmac
import os
import re
import shlex
import stat
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from gpufleet.errors import GpufleetError
from gpufleet.spec.text import encoding_of
from gpufleet.store.files import private_folder, write_file
from gpufleet.store.project import Home
from gpufleet_control.access.ssh_syntax import include_line

_INCLUDE_DEPTH = 16
_ETC = Path("/etc")


class UserConfig:
    def __init__(self, home: Home) -> None:
        self.aliases_file = home.path / "ssh" / "config"
        self._declined_file = home.path / "ssh" / "include-declined"
        self._folder = Path(os.path.expanduser("~/.ssh"))
        self.path = self._folder / "config"
        self.line = include_line(self.aliases_file)

    @property
    def installed(self) -> bool:
        """Whether our file is included for every host, which it is not below a `Host` or `Match`."""
        for keyword, values in _directives(self.path):
            if keyword in ("host", "match"):
                break
            if keyword == "include" and any(
                fnmatchcase(str(self.aliases_file), _pattern(self._folder, v)) for v in values
            ):
                return True
        return False

    @property
    def declined(self) -> bool:
        return self._declined_file.exists()

    def decline(self) -> None:
        write_file(self._declined_file, b"")

    def install(self) -> None:
        """Put the line first. The rest of the file, its mode and a link to it stay as they are."""
        if not self.installed:
            try:
                private_folder(self._folder)
                _prepend(self.path.resolve(), os.fsencode(self.line) + b"\n")
            except OSError as error:
                raise GpufleetError(
                    f"{self.path} cannot be changed: {error.strerror}. Put this at its top yourself:\n{self.line}"
                ) from None
        self._declined_file.unlink(missing_ok=True)

    def knows(self, name: str) -> bool:
        """Whether `ssh name` already means something, as far as can be told without asking the network."""
        for patterns in self._host_lines:
            wanted = any(fnmatchcase(name, p) for p in patterns if p.strip("*"))
            if wanted and not any(fnmatchcase(name, p[1:]) for p in patterns if p.startswith("!")):
                return True
        return name in self._names or any(
            hmac.digest(salt, name.encode(), "sha1") == digest for salt, digest in self._hashes
        )

    @cached_property
    def _host_lines(self) -> list[list[str]]:
        return [
            *self._hosts_in(self.path, self._folder),
            *self._hosts_in(_ETC / "ssh/ssh_config", _ETC / "ssh"),
        ]

    @cached_property
    def _names(self) -> set[str]:
        names = {"localhost"}
        for line in _lines(_ETC / "hosts"):
            names.update(line.partition("#")[0].lower().split()[1:])
        for line in _lines(self._folder / "known_hosts"):
            names.update(re.sub(r"^\[(.*)\]:\d+$", r"\1", name) for name in line.split()[0].split(","))
        return names

    @cached_property
    def _hashes(self) -> list[tuple[bytes, bytes]]:
        found = (
            re.fullmatch(r"\|1\|([A-Za-z0-9+/]{27}=)\|([A-Za-z0-9+/]{27}=)", name) for name in self._names
        )
        return [(base64.b64decode(each[1]), base64.b64decode(each[2])) for each in found if each]

    def _hosts_in(self, file: Path, folder: Path, depth: int = 0) -> Iterator[list[str]]:
        for keyword, values in _directives(file):
            if keyword == "host":
                yield [value.lower() for value in values]
            elif keyword == "match":
                criteria = pairwise(values)
                yield from (
                    v.lower().split(",") for k, v in criteria if k.lower() in ("host", "originalhost")
                )
            elif keyword == "include" and depth < _INCLUDE_DEPTH:
                for found in (Path(path) for value in values for path in glob.glob(_pattern(folder, value))):
                    if found.resolve() != self.aliases_file.resolve():
                        yield from self._hosts_in(found, folder, depth + 1)


def _pattern(folder: Path, included: str) -> str:
    return os.path.join(glob.escape(str(folder)), os.path.expanduser(included))


def _lines(file: Path) -> list[str]:
    try:
        lines = map(str.strip, os.fsdecode(file.read_bytes()).splitlines())
    except OSError:
        return []
    return [line for line in lines if line and not line.startswith("#")]


def _directives(file: Path) -> Iterator[tuple[str, list[str]]]:
    for line in _lines(file):
        if found := re.fullmatch(r"(?i)(host|match|include)[\s=]+(.*)", line):
            with suppress(ValueError):
                yield found[1].lower(), shlex.split(found[2], comments=True)


def _prepend(file: Path, text: bytes) -> None:
    content = file.read_bytes() if file.exists() else b""
    # With our line above its mark, no editor would know its encoding any more.
    if content.startswith(codecs.BOM_UTF8) or encoding_of(content) != "utf-8":
        raise GpufleetError(f"OpenSSH cannot read {file}. Save it as UTF-8 without a byte order mark.")
    if file.exists():
        write_file(file, text + b"\n" + content, mode=stat.S_IMODE(file.stat().st_mode))
    else:
        write_file(file, text)
