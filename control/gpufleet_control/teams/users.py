"""`project.users`: who may use a project through a server, and with which tokens."""

from dataclasses import dataclass, field
from datetime import datetime

from gpufleet.errors import GpufleetError
from gpufleet.records.base import utc_now
from gpufleet.records.member import Role
from gpufleet.store.tokens import new_token, token_digest
from gpufleet_control.api import Api, require, served
from gpufleet_providers.proxy.home import refresh
from gpufleet_providers.steps.gateways.routes import publish_gateways


@dataclass(frozen=True)
class TokenListing:
    id: str
    created_at: datetime
    expires_at: datetime | None


@dataclass(frozen=True)
class UserListing:
    name: str
    role: Role
    tokens: list[TokenListing] = field(default_factory=list)


@dataclass(frozen=True)
class NewToken:
    id: str
    token: str = field(repr=False)
    """Told this once, as only its digest is kept."""


class Users(Api):
    @served("viewer")
    def me(self) -> UserListing:
        """Return the caller's name and role."""
        return UserListing(self.store.user, self.store.role)

    @served("viewer")
    def all(self) -> list[UserListing]:
        """Return the users. Only admins see the tokens of others."""
        store, now = self.store, utc_now()
        return [
            UserListing(
                member.id,
                member.role,
                [
                    TokenListing(token.id, token.created_at, token.expires_at)
                    for token in member.tokens
                    if token.valid_at(now) and (store.role == "admin" or member.id == store.user)
                ],
            )
            for member in store.members.all()
        ]

    @served("admin")
    def add(self, name: str, role: Role = "member", expires_at: datetime | None = None) -> NewToken:
        """Add a user, and return their first token."""
        _require_future(expires_at)
        self.store.members.add(name, role)
        self.store.events.record("user.added", name, f"Added {name} as {role}")
        return self.new_token(name, expires_at)

    @served("admin")
    def set_role(self, name: str, role: Role) -> None:
        """Change a user's role. Their open sessions end."""
        self.store.members.set_role(name, role)
        self._changed("user.changed", name, f"Changed the role of {name} to {role}")

    @served("admin")
    def delete(self, name: str) -> None:
        """Delete a user and their tokens. Their runs carry on."""
        self.store.members.remove(name)
        self._changed("user.deleted", name, f"Deleted user {name}")

    # Not for members: a token that could make others would outlive its own expiry or revocation.
    @served("admin")
    def new_token(self, name: str, expires_at: datetime | None = None) -> NewToken:
        """Make one more token for a user."""
        _require_future(expires_at)
        token = new_token()
        record = self.store.members.grant(name, token_digest(token), expires_at)
        self._changed("token.created", name, f"Made the token {record.id} for {name}")
        return NewToken(record.id, token)

    @served("viewer")
    def revoke(self, name: str, token_id: str | None = None) -> None:
        """Revoke one of a user's tokens, or all. Anybody may revoke their own."""
        if name != self.store.user:
            require(self.context, "admin", "Revoking another user's token")
        self.store.members.revoke(name, token_id)
        self._changed(
            "token.revoked",
            name,
            f"Revoked {f'the token {token_id}' if token_id else 'all tokens'} of {name}",
        )

    def _changed(self, kind: str, name: str, message: str) -> None:
        self.store.events.record(kind, name, message, within=[("user", name)])
        refresh(self.store.home)
        publish_gateways(self.context)


def _require_future(expires_at: datetime | None) -> None:
    if expires_at and expires_at <= utc_now():
        raise GpufleetError("A token's expiry must lie in the future.")
