"""What the user's own disk says of a folder: who it is, and what it and its neighbours declare."""

import hashlib
import json
import os
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpufleet.bundles.git import Git, checkout_of, without_login
from gpufleet.bundles.packing import pack
from gpufleet.errors import GpufleetError
from gpufleet.records.declaration import FolderId, Kind, declaration_key, kind_of
from gpufleet.spec.loading import load_configurations
from gpufleet.spec.runs import JobSpec
from gpufleet.spec.syntax import parse_yaml
from gpufleet.spec.text import STDIN, Unreadable, read_text
from gpufleet_control.changes import Request

_GIVEN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
_URL = re.compile(r"[a-z+]+://(?:[^/]*@)?(?P<host>[^/]+?)(?::\d*)?/(?P<path>.*)")
_SCP_STYLE = re.compile(r"(?:[^/]*@)?(?P<host>[^/:]+):(?!//)(?P<path>.*)")
_SUBMODULE, _SKIPPED = "160000", "S"
"""As `git ls-files` marks them."""


@dataclass(frozen=True)
class Declared:
    kind: Kind
    name: str
    digest: str = ""
    """Of a run's spec and files."""

    @property
    def key(self) -> str:
        return declaration_key(self.kind, self.name)


@dataclass(frozen=True)
class FolderContents:
    id: FolderId
    declared: list[Declared]
    named_by_user: bool = False
    elsewhere: dict[str, str] = field(default_factory=dict)
    """By key, where each thing that is declared outside the folder is. Only looked for in order to prune."""


def read_folders(
    paths: Sequence[Path | str], requests: Sequence[Request], *, given_id: str | None, pruning: bool
) -> list[FolderContents]:
    """Describe those of the paths that are folders. `requests` are what all the paths hold."""
    folders = [*dict.fromkeys(Path(p).resolve() for p in paths if Path(p) != STDIN and os.path.isdir(p))]
    if pruning and not folders:
        raise GpufleetError("--prune removes what a folder used to declare. Name one, as in -f infra.")
    if given_id is not None and not (len(folders) == 1 and _GIVEN_ID.fullmatch(given_id)):
        raise GpufleetError("--folder-id names one folder, in up to 100 letters, digits, dots, - and _.")
    requested = {key: each for each in requests if (key := _key(each.spec.type, each.spec.name))}
    found = []
    for folder in folders:
        keys = [_key(entry.spec.type, entry.spec.name) for entry in load_configurations([folder])]
        declared = [_declared(requested[key]) for key in keys if key in requested]
        identity = FolderId(repository=given_id) if given_id else identify(folder, strictly=pruning)
        contents = FolderContents(identity, declared, named_by_user=bool(given_id))
        if pruning:
            _require_checked_out(folder)
            outside = dict.fromkeys(requested, "another of these paths") | dict(_in_checkout(folder))
            contents = replace(contents, elsewhere={k: v for k, v in outside.items() if k not in keys})
        found.append(contents)
    return found


def identify(folder: Path, *, strictly: bool = True) -> FolderId:
    """A folder is its repository's address and its path there. One that has none is this machine's alone."""
    top = checkout_of(folder)
    if top is None:
        return FolderId(repository=_on_this_machine(folder))
    git, url = Git(top), None
    try:
        remotes = git.run("remote").split()
        if remotes:
            url = git.run("remote", "get-url", "--", "origin" if "origin" in remotes else remotes[0])
    except GpufleetError as error:
        if strictly:
            raise GpufleetError(f"Git cannot tell which repository {folder} is in: {error}") from None
    repository = repository_of(url, top) if url else _on_this_machine(top)
    return FolderId(repository=repository, path="/".join(folder.relative_to(top).parts))


def repository_of(url: str, checkout: Path) -> str:
    """Return the same for a repository's HTTPS and SSH addresses, and nothing of a login."""
    url = without_login(url.strip())
    if found := _URL.fullmatch(url) or _SCP_STYLE.fullmatch(url):
        return f"{found['host']}/{found['path'].strip('/')}".lower().removesuffix(".git")
    return _on_this_machine((checkout / url.removeprefix("file://")).resolve())


def _on_this_machine(path: Path) -> str:
    return f"{socket.gethostname()}:{path.parent if path.name == '.git' else path}"


def _key(configuration_type: object, name: object) -> str | None:
    kind = kind_of(configuration_type)
    return declaration_key(kind, name) if kind and isinstance(name, str) else None


def _declared(request: Request) -> Declared:
    spec, kind = request.spec, kind_of(request.spec.type)
    assert kind is not None
    assert spec.name is not None
    if not isinstance(spec, JobSpec):
        return Declared(kind, spec.name)
    # Not the bundle's id: that has the branch and the umask, in which two checkouts of one commit differ.
    bundle = pack(spec, request.folder)
    files = [
        [entry._replace(mode=entry.mode & 0o100) for entry in source.tree.entries]
        for source in (bundle.sources if bundle else ())
    ]
    facts = json.dumps([spec.to_stored(), files], sort_keys=True)
    return Declared(kind, spec.name, hashlib.sha256(facts.encode()).hexdigest())


def _require_checked_out(folder: Path) -> None:
    """What a sparse checkout or a submodule that was not fetched leaves out would look dropped."""
    listed = Git(folder).run("ls-files", "-z", "-t", "--stage") if checkout_of(folder) else ""
    for entry in filter(None, listed.split("\0")):
        facts, _, name = entry.partition("\t")
        (tag, mode, *_), path = facts.split(), folder / name
        if mode == _SUBMODULE:
            place, missing = Path(name), not any(path.glob("*"))
        else:
            is_yaml = name.lower().endswith((".yml", ".yaml"))
            place, missing = Path(name).parent, tag == _SKIPPED and is_yaml and not path.exists()
        # Hidden folders are never read.
        if missing and not any(part.startswith(".") for part in place.parts):
            raise GpufleetError(
                f"{path} is in Git but not checked out, so --prune cannot tell what the folder declares. "
                "Run `git submodule update --init`, or widen the sparse checkout."
            )


def _in_checkout(folder: Path) -> Iterator[tuple[str, str]]:
    """Find what has moved to a folder that has not been applied yet."""
    top = checkout_of(folder)
    if top is None:
        return
    listed = Git(top).run("ls-files", "-z", "--cached", "--others", "--exclude-standard", "*.yml", "*.yaml")
    for name in listed.split("\0"):
        with suppress(Unreadable):
            for _, data in parse_yaml(read_text(top / name)) if os.path.isfile(top / name) else ():
                if isinstance(data, Mapping) and (key := _key(data.get("type"), data.get("name"))):
                    yield key, name.encode(errors="replace").decode()
