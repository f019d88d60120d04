"""Running Pulumi on the CLI's own stacks, and recovering them after a crash."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from gpufleet.errors import GpufleetError
from gpufleet.store.checkpoints import StackState
from gpufleet.store.files import write_file
from gpufleet.store.project import Store
from gpufleet.tools import Tool, find_pulumi
from gpufleet_control.stacks.backend import is_separate, pulumi_project, state_environment
from gpufleet_providers.channel import VARIABLE, Channel
from gpufleet_providers.steps.context import Context

if TYPE_CHECKING:
    from gpufleet_control.stacks.automation import Automation

_RELAY_SECONDS = 0.05
_NO_DOWNLOADS = "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION"


class UpdateFailed(GpufleetError):
    pass


class EngineKilled(GpufleetError):
    pass


def fleet_stack(name: str) -> str:
    return f"fleet.{name}"


def run_stack(run_id: str) -> str:
    return f"run.{run_id}"


def stack_lock(name: str) -> str:
    return f"stack {name}"


def is_being_updated(store: Store, name: str) -> bool:
    return store.locks.held(stack_lock(name))


def user_command(store: Store, say: Callable[[str], None]) -> tuple[Path, dict[str, str]]:
    """Return the Pulumi CLI and an environment for it, in which the user's own variables come first."""
    pulumi = find_pulumi(say)
    defaults = {} if os.environ.get("PULUMI_BACKEND_URL") else state_environment(store)
    # Only a holder on this machine can be proved dead.
    for lock in store.checkpoints.engine_locks() if defaults else ():
        if lock.pid and not lock.live:
            store.checkpoints.remove_lock(lock)
    # The bucket opens to its own keys alone.
    keys = {name: value for name, value in defaults.items() if name.startswith("AWS_")}
    return pulumi.path, {**defaults, **os.environ, **keys, **_pulumi_environment(store, pulumi)}


def _pulumi_environment(store: Store, pulumi: Tool) -> dict[str, str]:
    """Return what lets Pulumi find its helpers, this Python and this home, whatever is on PATH."""
    return {
        **store.home.environment,
        "PATH": os.pathsep.join([str(pulumi.path.parent), os.environ.get("PATH", os.defpath)]),
        "PULUMI_PYTHON_CMD": sys.executable,
        "PULUMI_SKIP_UPDATE_CHECK": "true",
        "GRPC_ENABLE_FORK_SUPPORT": "0",
    }


@contextmanager
def hold_stack(context: Context, name: str, *, wait: bool = True) -> Iterator["Stack"]:
    """Be the only one to update a stack. Pulumi is not started until something needs it."""
    with context.hold(stack_lock(name), wait=wait):
        stack = Stack(context, name)
        stack.outlast_orphaned_engine()
        yield stack


class Stack:
    def __init__(self, context: Context, name: str) -> None:
        self._context = context
        self._checkpoints = context.store.checkpoints
        self._workspace = context.store.folder / "workspace"
        self.name = name

    @property
    def state(self) -> StackState:
        return self._checkpoints.read(self.name) or StackState()

    def outlast_orphaned_engine(self) -> None:
        """An engine can outlive the command that started it. Its lock is live, so it is waited for."""
        for lock in self._checkpoints.engine_locks(self.name):
            if lock.live:
                self._context.say(
                    f"Waiting for Pulumi (process {lock.pid}), which is still updating {self.name}"
                )
            while lock.live:
                self._context.pause(0.2)

    def up(self, program: Callable[[], None]) -> None:
        with self._automation() as pulumi:
            if self._checkpoints.read(self.name) is None:
                self._create(pulumi)
            elif self.state.interrupted:
                # Only a warning is at stake: every create is safe to repeat.
                with suppress(GpufleetError):
                    pulumi.clear_pending_operations()
            with self._copied(pulumi):
                pulumi.up(partial(self._in_scope, self.state, program))

    def _in_scope(self, state: StackState, program: Callable[[], None]) -> None:
        from pulumi_gpufleet.scope import Scope, use_scope

        use_scope(Scope(self._context, None, state))
        program()

    def _create(self, pulumi: "Automation") -> None:
        separate = is_separate(self._context.store)
        # `stack init` takes a sixth of an apply, mostly to derive a key that the update then derives again.
        if separate or not self._checkpoints.add_empty(self.name):
            pulumi.create(may_exist=separate)

    def recover(self) -> None:
        """Clear the lock and the pending operations of an update that died."""
        with self._automation() as pulumi, self._copied(pulumi):
            if self.state.interrupted:
                pulumi.clear_pending_operations()

    def remove(self) -> None:
        """Remove a stack whose machines and jobs are all confirmed gone."""
        if self._checkpoints.read(self.name) is not None:
            with self._automation() as pulumi:
                pulumi.remove()
        self._checkpoints.remove_leftovers(self.name)
        (self._workspace / f"Pulumi.{self.name}.yaml").unlink(missing_ok=True)

    @contextmanager
    def _copied(self, pulumi: "Automation") -> Iterator[None]:
        """Keep a copy of state that is in a separate backend, for the commands that never start Pulumi."""
        if not is_separate(self._context.store):
            yield
            return
        self._checkpoints.begin_copy(self.name)
        try:
            yield
        except GpufleetError as error:
            # A killed engine has left its lock, which the next update must know to clear.
            self._checkpoints.end_copy(self.name, pulumi.export(), locked=isinstance(error, EngineKilled))
            raise
        self._checkpoints.end_copy(self.name, pulumi.export(), locked=False)

    @contextmanager
    def _automation(self) -> Iterator["Automation"]:
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        # Importing Pulumi takes half a second, which commands that only read must not pay.
        from gpufleet_control.stacks.automation import Automation

        tool = find_pulumi(self._context.say)
        project_file = self._workspace / "Pulumi.yaml"
        content = f"name: {pulumi_project(self._context.store)}\nruntime: python\n".encode()
        if not (project_file.exists() and project_file.read_bytes() == content):
            write_file(project_file, content)
        with (
            TemporaryDirectory(prefix="gpufleet-") as folder,
            _relaying(self._context, Path(folder)) as errors,
        ):
            pulumi = Automation(
                tool, self._workspace, self._environment(tool) | {VARIABLE: folder}, self.name
            )
            try:
                # An orphan may have taken its lock only now, and `cancel` would remove a live one too.
                self.outlast_orphaned_engine()
                self._checkpoints.drop_torn_attributes(self.name)
                if self._checkpoints.engine_locks(self.name):
                    # A backend that lets its locks expire has nothing to cancel, and says so.
                    with suppress(*[GpufleetError] if is_separate(self._context.store) else []):
                        pulumi.cancel()
                yield pulumi
            except GpufleetError as failure:
                self._context.store.locks.check()
                # Our providers' own words are clearer than Pulumi's account of them.
                raise UpdateFailed("\n".join(errors()) or str(failure)) from failure

    def _environment(self, tool: Tool) -> dict[str, str]:
        store = self._context.store
        kept = ["PULUMI_ACCESS_TOKEN"] if is_separate(store) else []
        return {
            # The user's own Pulumi settings are for the user's own stacks.
            **{name: "" for name in os.environ if name.startswith("PULUMI_") and name not in kept},
            **_pulumi_environment(store, tool),
            **state_environment(store),
            "PULUMI_CONFIG_PASSPHRASE": store.keys.passphrase,
            "PULUMI_HOME": str(self._workspace / "home"),
            # Only a stack that declares a resource of a plugin, as one on Kubernetes does, downloads it.
            _NO_DOWNLOADS: os.environ.get(_NO_DOWNLOADS, ""),
            "PULUMI_DIY_BACKEND_DISABLE_CHECKPOINT_BACKUPS": "true",
        }


def _kill_engine(channel: Path) -> None:
    """With our lock lost it must write no more state, as even a polite ending would."""
    import psutil

    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.environ().get(VARIABLE) == str(channel):
                child.kill()


@contextmanager
def _relaying(context: Context, folder: Path) -> Iterator[Callable[[], list[str]]]:
    """Pass on the providers' progress, and pass Ctrl-C to them. Yields a way to get their errors."""
    channel, done, reading = Channel(folder), threading.Event(), threading.Lock()
    errors: dict[str, None] = {}

    def drain() -> list[str]:
        with reading:
            for kind, text in channel.receive():
                errors.setdefault(text) if kind == "error" else context.say(text)
            return list(errors)

    def relay() -> None:
        while not done.wait(_RELAY_SECONDS):
            drain()
            try:
                context.store.locks.check()
            except GpufleetError:
                _kill_engine(folder)

    threading.Thread(target=relay, daemon=True).start()
    # A KeyboardInterrupt here would orphan the engine and its lock, so it is put off until the engine is done.
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGINT, lambda *_: channel.cancel()) if on_main_thread else None
    try:
        yield drain
    finally:
        done.set()
        drain()
        if on_main_thread:
            signal.signal(signal.SIGINT, previous)
        if channel.cancelled():
            raise KeyboardInterrupt
