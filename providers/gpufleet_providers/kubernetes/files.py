"""Laying files down in a pod, and fetching them. The image needs `tar`."""

import posixpath
import time
from collections.abc import Callable, Iterator

from gpufleet.agent.transfer import tar_stream
from gpufleet.agent.transfer.manifest import FOLDER, Tree, decode
from gpufleet.hosts.transfer import Parcel
from gpufleet.planning.kubernetes.scripts import SCRATCH
from gpufleet_providers.kubernetes.kubectl import Kubectl

_FIND_TARGET = f"""
fail() {{ echo "$1" >&2; exit 1; }}
command -v tar >/dev/null || fail "Copying files needs \\`tar\\` in the image."
if [ -d {SCRATCH} ]; then
  until [ -s {SCRATCH}/folder ]; do sleep 1; done
  cd "$(cat {SCRATCH}/folder)" || exit
fi
case $1 in "~" | "~/"*) target=$HOME${{1#"~"}} ;; /*) target=$1 ;; *) target=$PWD/$1 ;; esac
"""
# Arguments: the path, the root's name if it may go into a folder there, `if_exists`, and the root's kind.
_LAY = f"""{_FIND_TARGET}
if [ -n "$2" ] && {{ [ -d "$target" ] || [ "$target" != "${{target%/}}" ]; }}; then target=$target/$2; fi
folder=$target
[ "$4" = folder ] || folder=$(dirname "$target")
if [ -n "$3" ] && [ -n "$(find "$target" -xdev ! -type d 2>/dev/null | head -n 1)" ]; then
  [ "$3" = skip ] || fail "The repo's folder $target is not empty. \
Choose another \\`path\\` or \\`working_dir\\`, or set \\`if_exists: skip\\`."
  cat >/dev/null
else
  mkdir -p "$folder" 2>/dev/null && [ -w "$folder" ] ||
    fail "The job's user may not write in $folder. Choose another path, or set \\`user\\`."
  tar -xof - -C "$folder" || exit
  [ "$4" = folder ] || mv -f "$folder/.gpufleet-file" "$target" || exit
fi
cd "$folder" && pwd
"""
_FETCH = f"""{_FIND_TARGET}
[ -e "$target" ] || exit 0
[ ! -d "$target" ] || exec tar -cf - -C "$target" .
exec tar -chf - -C "$(dirname "$target")" "./${{target##*/}}"
"""


def lay(kubectl: Kubectl, pod: str, parcel: Parcel, progress: Callable[[int], None]) -> dict[str, str]:
    """Returns the variables that tell the job where its repo is. Raises CommandFailed with the cause."""
    variables = {}
    for tree in decode(parcel.read(parcel.manifest)):
        arguments = (tree.path, tree.name_inside or "", tree.if_exists or "", tree.entries[0].kind)
        content = tar_stream.in_pieces(_members(tree, parcel, progress))
        folder = kubectl.script(pod, _LAY, *arguments, supply=content).strip()
        if tree.repo_id:
            variables = {"DSTACK_REPO_ID": tree.repo_id, "DSTACK_REPO_DIR": posixpath.normpath(folder)}
    return variables


def fetch(kubectl: Kubectl, pod: str, path: str) -> Iterator[bytes]:
    """Yield a tar file whose first member is the path, or nothing if there is no such path."""
    with kubectl.reading(kubectl.in_pod(pod, ["/bin/sh", "-c", _FETCH, "sh", path])) as output:
        yield from iter(lambda: output.read(tar_stream.PIECE_BYTES), b"")


def _members(tree: Tree, parcel: Parcel, progress: Callable[[int], None]) -> Iterator[bytes]:
    now = int(time.time())

    def content(digests: tuple[str, ...]) -> Iterator[bytes]:
        for digest in digests:
            yield parcel.read(digest)
            progress(parcel.sizes[digest])

    # A folder that exists keeps its owner and mode, so the root is not a member.
    for entry in tree.entries[1:] if tree.entries[0].kind == FOLDER else tree.entries:
        info = tar_stream.header(entry.name or ".gpufleet-file", entry, now)
        yield from tar_stream.member(info, content(entry.chunks))
    yield tar_stream.END
