"""The served methods of `Project`. Routes, the OpenAPI document and the client are all made from this one list."""

import inspect
from collections import abc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property, reduce
from operator import or_
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from pydantic import (
    AwareDatetime,
    Base64Bytes,
    BaseModel,
    ConfigDict,
    NonNegativeInt,
    TypeAdapter,
    create_model,
)

from gpufleet.records.run import RunRecord
from gpufleet_control import vocabulary
from gpufleet_control.api import Part, Terms, terms_of
from gpufleet_control.changes import Change, Request
from gpufleet_control.project import Project
from gpufleet_control.remote.wire import Approval, Planned, RunReference, Submission

CHANGES: dict[str, type] = {kind.__name__: kind for kind in get_args(Change)}

_IN_RESULTS: dict[Any, Any] = {bytes: Base64Bytes, **dict.fromkeys(CHANGES.values(), Planned)}
_IN_ARGUMENTS: dict[Any, Any] = {
    bytes: Base64Bytes,
    int: NonNegativeInt,  # Each is a count or an index.
    datetime: AwareDatetime,
    RunRecord: RunReference,
    Request: Submission,
    **dict.fromkeys(CHANGES.values(), Approval),
}


@dataclass(frozen=True)
class Operation:
    part: str | None
    method: Callable[..., Any]
    terms: Terms

    @property
    def path(self) -> str:
        """Below /api/projects/PROJECT/."""
        return "/".join(filter(None, [self.part, self.method.__name__]))

    @cached_property
    def streams(self) -> bool:
        return get_origin(self._hints["return"]) in (abc.Iterator, abc.Generator)

    @cached_property
    def arguments(self) -> type[BaseModel]:
        _, *parameters = inspect.signature(self.method).parameters.values()
        fields: dict[str, Any] = {
            each.name: (
                _on_the_wire(self._hints[each.name], _IN_ARGUMENTS),
                ... if each.default is each.empty else each.default,
            )
            for each in parameters
        }
        return create_model(f"{self._title}Arguments", __config__=ConfigDict(extra="forbid"), **fields)

    @cached_property
    def reply(self) -> type[BaseModel]:
        """The frame that carries the result, or one item of a stream."""
        hint = self._hints["return"]
        name, hint = ("item", get_args(hint)[0]) if self.streams else ("result", hint)
        fields: dict[str, Any] = {name: (_on_the_wire(hint, _IN_RESULTS), ...)}
        return create_model(f"{self._title}Reply", **fields)

    @cached_property
    def _hints(self) -> dict[str, Any]:
        return get_type_hints(
            self.method, localns=None if self.part else vars(vocabulary), include_extras=True
        )

    @property
    def _title(self) -> str:
        return self.path.title().replace("/", "").replace("_", "")


@cache
def operations() -> dict[str, Operation]:
    parts = {name: part.kind for name, part in vars(Project).items() if isinstance(part, Part)}
    found = [*served_by(Project, None), *(each for name in parts for each in served_by(parts[name], name))]
    return {operation.path: operation for operation in found}


def served_by(kind: type, part: str | None) -> Iterator[Operation]:
    for method in vars(kind).values():
        if terms := terms_of(method):
            yield Operation(part, method, terms)


def each_in(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Convert a value, or each item of a list, to or from what stands in for it."""
    if type(value) in (list, tuple):
        return type(value)(each_in(item, convert) for item in value)
    return convert(value)


def decode_change(kind: str, fields: Mapping[str, Any]) -> Change:
    change: Change = TypeAdapter(CHANGES[kind]).validate_python(fields)
    return change


def _on_the_wire(hint: Any, stand_ins: Mapping[Any, Any]) -> Any:
    origin = get_origin(hint)
    if origin is None:
        return stand_ins.get(hint, hint)
    if origin not in (Union, UnionType, list, tuple, abc.Sequence, abc.Collection, abc.Iterable):
        return hint
    items = tuple(_on_the_wire(item, stand_ins) for item in get_args(hint))
    if origin in (Union, UnionType):
        return reduce(or_, items)
    container: Any = tuple if origin is tuple else list
    return container[items]
