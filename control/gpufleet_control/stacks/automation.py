"""Pulumi's Automation API, less the calls that only fetch what the checkpoint already says."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pulumi import automation as auto
from pulumi.automation._stack import StackInitMode
from semver import VersionInfo

from gpufleet.errors import GpufleetError
from gpufleet.tools import Tool
from gpufleet_control.stacks.engine import EngineKilled

_PARALLEL = 64
_TAIL_LINES = 15


class _KnownCommand(auto.PulumiCommand):
    """Skips `pulumi version`."""

    def __init__(self, tool: Tool) -> None:
        self.command = str(tool.path)
        self.version = VersionInfo.parse(tool.version)


class _LeanStack(auto.Stack):
    """Skips `stack select`, and the three calls that follow an update."""

    def __init__(self, name: str, workspace: auto.Workspace) -> None:
        self.name, self.workspace, self._mode = name, workspace, StackInitMode.SELECT

    def outputs(self) -> Any:
        return {}

    def info(self, show_secrets: bool = True) -> Any:
        return object()


class Automation:
    def __init__(self, tool: Tool, folder: Path, env: dict[str, str], stack: str) -> None:
        self._workspace = auto.LocalWorkspace(
            work_dir=str(folder), env_vars=env, pulumi_command=_KnownCommand(tool)
        )
        self._stack = _LeanStack(stack, self._workspace)

    def create(self, *, may_exist: bool = False) -> None:
        verb = ("select", "--create") if may_exist else ("init", "--no-select")
        self._run("stack", *verb, "--secrets-provider", "passphrase", self._stack.name)

    def export(self) -> str:
        return self._run("stack", "export", "--stack", self._stack.name)

    def up(self, program: Callable[[], None]) -> None:
        # Pulumi deletes last, so without `continue_on_error` one sold-out create would skip every delete.
        with _errors():
            self._stack.up(program=program, parallel=_PARALLEL, continue_on_error=True, color="never")

    def cancel(self) -> None:
        self._run("cancel", "--yes", "--stack", self._stack.name)

    def clear_pending_operations(self) -> None:
        self._run(
            "refresh", "--yes", "--skip-preview", "--clear-pending-creates", "--stack", self._stack.name
        )

    def remove(self) -> None:
        try:
            self._run("stack", "rm", "--yes", "--force", self._stack.name)
        except GpufleetError as error:
            # A copy of a stack can outlive the stack.
            if not isinstance(error.__cause__, auto.StackNotFoundError):
                raise

    def _run(self, *arguments: str) -> str:
        with _errors():
            return self._workspace.pulumi_command.run(
                list(arguments), self._workspace.work_dir, self._workspace.env_vars
            ).stdout


@contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except auto.CommandError as error:
        if killed := re.match(r"\s*code: -(\d+)", str(error)):
            raise EngineKilled(f"Pulumi was killed by signal {killed[1]}. Run the command again.") from error
        lines = [line for line in str(error).splitlines() if line.strip()]
        raise GpufleetError("\n".join(["Pulumi failed:", *lines[-_TAIL_LINES:]])) from error
