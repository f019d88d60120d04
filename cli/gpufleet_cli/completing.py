"""What may come next on a command line."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpufleet.errors import GpufleetError

_KIND_OF_OPTION = {"--project": "project", "--fleet": "fleet"}
_NAMED_BY_GROUP = ("fleet", "volume", "gateway", "secret", "project")


@dataclass
class _Line:
    """The words before the cursor, read. Typer keeps its classes of commands and parameters private."""

    command: Any
    path: list[str] = field(default_factory=list)
    arguments: int = 0
    awaiting: Any = None
    """The option whose value comes next."""
    project: str | None = None

    def take(self, word: str) -> None:
        if self.awaiting:
            # Bash gives `--project=lab` as three words.
            if word != "=":
                self.project = word if "--project" in self.awaiting.opts else self.project
                self.awaiting = None
        elif word.startswith("-"):
            flag, equals, value = word.partition("=")
            self.awaiting = next((o for o in self.options if flag in o.opts and not o.is_flag), None)
            if equals and self.awaiting:
                self.take(value)
        elif word in self.subcommands:
            self.command, self.path = self.subcommands[word], [*self.path, word]
        else:
            self.arguments += 1

    @property
    def subcommands(self) -> dict[str, Any]:
        return {name: c for name, c in getattr(self.command, "commands", {}).items() if not c.hidden}

    @property
    def options(self) -> list[Any]:
        return [parameter for parameter in self.command.params if parameter.param_type_name == "option"]

    @property
    def next_argument(self) -> Any:
        arguments = [p for p in self.command.params if p.param_type_name == "argument"]
        return arguments[self.arguments] if self.arguments < len(arguments) else None


def candidates(root: Any, before: Sequence[str], typed: str) -> list[str]:
    if "--" in before:
        return []
    line = _Line(root)
    for word in before:
        line.take(word)
    return sorted({word for word in _possible(line, typed) if word.startswith(typed)})


def _possible(line: _Line, typed: str) -> Iterable[str]:
    if line.awaiting:
        kind = next((_KIND_OF_OPTION[flag] for flag in line.awaiting.opts if flag in _KIND_OF_OPTION), None)
        return _names(kind, line) if kind else _choices(line.awaiting)
    if typed.startswith("-"):
        return ["--help", *(f for o in line.options if not o.hidden for f in (*o.opts, *o.secondary_opts))]
    argument = line.next_argument
    if argument is None:
        return line.subcommands
    if argument.metavar == "RUN":
        return _names("live run" if line.path[-1] in ("stop", "attach", "exec") else "run", line)
    if argument.metavar == "NAME" and line.path[0] in _NAMED_BY_GROUP:
        return _names(line.path[0], line)
    return _choices(argument)


def _choices(parameter: Any) -> list[str]:
    # Older releases of Typer call it `type`.
    kind = getattr(parameter, "type_descriptor", None) or parameter.type
    return [str(choice) for choice in getattr(kind, "choices", None) or ()]


def _names(kind: str, line: _Line) -> list[str]:
    from gpufleet_control.reports.known_names import known_names

    try:
        return known_names(kind, line.project)
    except (GpufleetError, OSError):
        return []  # The command itself will say what is wrong.
