"""Which methods of `Project` have an HTTP form, and who may call them.

A method with `@served(role)` gets a route, an OpenAPI entry and a client from its annotations. One without is not
served. Arguments and results must be values that pydantic can serialise. Their types must be importable at run time,
from the method's own module or from `vocabulary`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Generic, Self, TypeVar, overload

from gpufleet.errors import GpufleetError
from gpufleet.records.member import Role, covers
from gpufleet_providers.steps.context import Context

F = TypeVar("F", bound=Callable[..., Any])
A = TypeVar("A", bound="Api")

REQUEST_MEGABYTES = 2


class Forbidden(GpufleetError):
    """The caller's role is not enough."""


@dataclass(frozen=True)
class Terms:
    role: Role
    megabytes: int


def served(role: Role, *, megabytes: int = REQUEST_MEGABYTES) -> Callable[[F], F]:
    """Serve a method to this role and those above it, in requests of up to `megabytes`."""

    def mark(method: F) -> F:
        method.terms = Terms(role, megabytes)  # type: ignore[attr-defined]
        return method

    return mark


def terms_of(method: object) -> Terms | None:
    terms = getattr(method, "terms", None)
    return terms if isinstance(terms, Terms) else None


def require(context: Context, role: Role, action: str) -> None:
    """For a method whose least role depends on its arguments. Without a server, the user is an admin."""
    store = context.store
    if not covers(store.role, role):
        raise Forbidden(f"{action} is for {role}s, and {store.user} is a {store.role} of {store.project}.")


class Api:
    """A group of methods of `Project`, such as `project.secrets`."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.store = context.store


class Part(Generic[A]):
    """Puts a group on `Project`: `secrets: Part[Secrets] = Part("secrets:Secrets")`. It is imported on use."""

    def __init__(self, kind: str) -> None:
        self._kind = f"gpufleet_control.{kind}"

    @property
    def kind(self) -> type[A]:
        kind: type[A] = resolve_name(self._kind)
        return kind

    @overload
    def __get__(self, project: None, owner: type) -> Self: ...
    @overload
    def __get__(self, project: object, owner: type) -> A: ...
    def __get__(self, project: Any, owner: type) -> Self | A:
        return self if project is None else self.kind(project.context)
