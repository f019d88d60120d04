"""Programs that gpufleet needs: taken from PATH, or else installed once into the user's cache folder."""

import contextlib
import fcntl
import hashlib
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from gpufleet.errors import GpufleetError

Progress = Callable[[str], None]

_VERSION = r"\d+\.\d+\.\d+\S*"
PLATFORM_VARIABLE = "GPUFLEET_TOOL_PLATFORM"
"""Has the installer of conda-forge fetch for another platform than this one."""


@dataclass(frozen=True)
class Tool:
    path: Path
    version: str
    """Without a leading `v`."""


@dataclass(frozen=True)
class Installer:
    source: str
    argv: tuple[str, ...]
    """Takes one more argument, a prefix, and leaves the program in that prefix's `bin`."""
    draws_progress: bool = False
    """Whether its standard error holds only a progress bar, and so belongs on the terminal."""
    timeout_seconds: float = 15 * 60


@dataclass(frozen=True)
class Program:
    command: str
    title: str
    minimum_version: str
    companions: tuple[str, ...]
    """Other commands that it is useless without."""
    installers: tuple[Installer, ...]
    version_arguments: tuple[str, ...] = ("version",)


def conda_forge(*specs: str) -> Installer:
    # -P keeps the user's working folder, which may hold any module, off the import path.
    argv = (sys.executable, "-P", "-m", "gpufleet.conda_installer", *specs)
    return Installer("conda-forge", argv, draws_progress=True)


_PULUMIS_INSTALLER = "import sys, pulumi.automation as auto; auto.PulumiCommand.install(root=sys.argv[1])"

PULUMI = Program(
    command="pulumi",
    title="the Pulumi CLI",
    minimum_version="3.125",
    companions=("pulumi-language-python", "pulumi-resource-pulumi-python"),
    installers=(
        conda_forge("pulumi-core >=3.125,<4", "pulumi-sdk-python >=3.125,<4"),
        Installer("Pulumi's installer", (sys.executable, "-P", "-c", _PULUMIS_INSTALLER)),
    ),
)

CADDY = Program(
    command="caddy",
    title="Caddy",
    # Earlier ones forget how busy an upstream is if it comes from DNS.
    minimum_version="2.11.2",
    companions=(),
    installers=(conda_forge("caddy >=2.11.2,<2.12"),),
)


class _Unusable(Exception):
    """Why one copy of a program, or one way to get it, will not do."""


def _silent(note: str) -> None:
    pass


def find_pulumi(progress: Progress = _silent) -> Tool:
    return find(PULUMI, progress)


def installed_pulumi() -> Tool | None:
    return installed(PULUMI)


def cache_folder() -> Path:
    return platformdirs.user_cache_path("gpufleet") / "tools"


def installed(program: Program, progress: Progress = _silent) -> Tool | None:
    """Return a usable copy of the program, if there is one. Installs nothing."""
    on_path = shutil.which(program.command)
    if on_path:
        try:
            return _inspect(program, Path(on_path).absolute())
        except _Unusable as reason:
            progress(f"Not using {on_path}: {reason}.")
    return _cached(program)


def find(program: Program, progress: Progress = _silent) -> Tool:
    """Return a usable copy of the program, installing one if need be."""
    if tool := installed(program, progress):
        return tool
    try:
        with _install_lock(program, progress):
            return _cached(program) or _install(program, progress)
    except OSError as error:
        raise GpufleetError(
            f"Could not install {program.title} in {cache_folder()}: {error.strerror or error}. "
            f"Make that folder writable, or {_by_hand(program)}."
        ) from error


def find_for_linux(program: Program, progress: Progress = _silent) -> Path:
    """Return a copy of a program from conda-forge that an x86 Linux host can run."""
    subdir = "linux-64"
    if sys.platform == "linux" and platform.machine() == "x86_64":
        return find(program, progress).path
    final = cache_folder() / f"{program.command}-{program.minimum_version}-{subdir}"
    with _install_lock(program, progress), tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
        if not final.exists():
            progress(f"Downloading {program.title} for {subdir} (needed only once)")
            installer, prefix = program.installers[0], Path(scratch, "prefix")
            try:
                command = ["env", f"{PLATFORM_VARIABLE}={subdir}", *installer.argv, str(prefix)]
                _run(command, installer.timeout_seconds, scratch)
            except _Unusable as reason:
                raise GpufleetError(
                    f"Could not download {program.title} for {subdir}: {reason}. Check the network and try again."
                ) from None
            (prefix / "bin" / program.command).rename(final)
    return final


def _by_hand(program: Program) -> str:
    return f"put `{program.command}` {program.minimum_version} or later on PATH yourself"


def _cached(program: Program) -> Tool | None:
    try:
        return _inspect(program, cache_folder() / program.command / "bin" / program.command)
    except _Unusable:
        return None


def _inspect(program: Program, path: Path) -> Tool:
    try:
        version = _version(path, program.version_arguments)
    except OSError as error:
        raise _Unusable(f"it cannot be run ({error.strerror})") from error
    if _numbers(version) < _numbers(program.minimum_version):
        raise _Unusable(f"it is version {version}, and gpufleet needs {program.minimum_version} or later")
    folders = os.pathsep.join([str(path.resolve().parent), *os.get_exec_path()])
    for companion in program.companions:
        if not shutil.which(companion, path=folders):
            raise _Unusable(f"it comes without {companion}")
    return Tool(path, version)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _version(path: Path, arguments: tuple[str, ...]) -> str:
    """Return the binary's version, asking it only if it has changed: starting Pulumi takes 0.3 s."""
    status = path.stat()
    identity = f"{path.resolve()} {status.st_size} {status.st_mtime_ns}"
    record = cache_folder() / "versions" / hashlib.sha256(os.fsencode(identity)).hexdigest()[:32]
    with contextlib.suppress(OSError, ValueError):
        # The newline tells a whole record from one that is still being written.
        if known := re.fullmatch(rf"({_VERSION})\n", record.read_text()):
            return known[1]
    version = _ask_version(path, arguments)
    with contextlib.suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(f"{version}\n")
    return version


def _ask_version(path: Path, arguments: tuple[str, ...]) -> str:
    output = _run([str(path), *arguments], timeout_seconds=60)
    found = re.search(rf"^(?:Client Version: )?v?({_VERSION})", output, re.MULTILINE)
    if not found:
        raise _Unusable("it does not tell its version")
    return found[1]


@contextlib.contextmanager
def _install_lock(program: Program, progress: Progress) -> Iterator[None]:
    cache_folder().mkdir(parents=True, exist_ok=True)
    with open(cache_folder() / f"{program.command}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress(f"Waiting for another process that is installing {program.title}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _install(program: Program, progress: Progress) -> Tool:
    for leftover in cache_folder().glob(f"{program.command}.partial-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    failures = []
    for installer in program.installers:
        progress(f"Installing {program.title} from {installer.source} (needed only once)")
        try:
            return _install_with(program, installer)
        except _Unusable as reason:
            failures.append(f"  {installer.source}: {reason}\n")
    raise GpufleetError(
        f"Could not install {program.title}.\n{''.join(failures)}"
        f"Check the network and try again, or {_by_hand(program)}."
    )


def _install_with(program: Program, installer: Installer) -> Tool:
    """Install beside the final place and rename, so that what is there is always whole."""
    final = cache_folder() / program.command
    with tempfile.TemporaryDirectory(
        prefix=f"{program.command}.partial-", dir=cache_folder(), ignore_cleanup_errors=True
    ) as scratch:
        prefix = Path(scratch, "prefix")
        on_terminal = installer.draws_progress and os.isatty(2)
        _run([*installer.argv, str(prefix)], installer.timeout_seconds, scratch, on_terminal)
        _inspect(program, prefix / "bin" / program.command)
        if os.path.lexists(final):
            final.rename(Path(scratch, "replaced"))
        prefix.rename(final)
    return _inspect(program, final / "bin" / program.command)


def _run(argv: list[str], timeout_seconds: float, scratch: str = "", stderr_to_terminal: bool = False) -> str:
    env = {**os.environ, "PULUMI_SKIP_UPDATE_CHECK": "true"} | ({"TMPDIR": scratch} if scratch else {})
    with subprocess.Popen(
        argv,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=None if stderr_to_terminal else subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout_seconds)
        except subprocess.TimeoutExpired:
            raise _Unusable(f"it did not finish in {timeout_seconds:g} s") from None
        finally:
            # After Ctrl-C too, and the whole group, because an install script has children.
            if process.returncode is None:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
    if process.returncode != 0:
        last_line = output.strip().rpartition("\n")[2].strip()
        raise _Unusable(last_line[:400] or f"it exited with code {process.returncode}")
    return output
