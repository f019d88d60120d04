"""A run's arguments, some of which may be Outputs of other resources."""

import hashlib
import json
import os
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

from pulumi import Output

from gpufleet.bundles.packing import Bundle
from gpufleet.planning.resolution import resolve_run
from gpufleet.planning.support import supported
from gpufleet.spec.interpolation import escape
from gpufleet.spec.loading import parse_configuration
from gpufleet.spec.runs import JobSpec

_DIGEST_ROUNDS = 50_000
_STAND_IN = "unknown"


class RunInputs:
    def __init__(self, fields: Mapping[str, Any], args: Sequence[str]) -> None:
        self._args = args
        written = dict(fields)
        self.pending: dict[tuple[str, ...], Any] = {}
        """The values still to come, by their path in the spec."""
        for key in ("image", "env", "registry_auth"):
            if _is_pending(written.get(key)):
                self.pending[key,] = written[key]
                written[key] = _STAND_IN if key == "image" else {}
            elif isinstance(written.get(key), Mapping):
                self.pending |= {(key, inner): v for inner, v in written[key].items() if _is_pending(v)}
                written[key] = {
                    inner: _STAND_IN if _is_pending(v) else v for inner, v in written[key].items()
                }
        checked = supported(parse_configuration(written), in_program=True)
        assert isinstance(checked, JobSpec)
        self.outline = checked
        """The spec with stand-ins for those values, which is enough to check it and to price it."""

    def resolved(self, values: Sequence[Any] = ()) -> JobSpec:
        """Return the spec with its variables filled in, given the pending values in their order."""
        given: dict[str, str | None] = {}
        changes: dict[str, Any] = {}
        for (key, *inner), value in zip(self.pending, values, strict=False):
            if key == "env":
                given |= {name: _text(v) for name, v in ({inner[0]: value} if inner else value).items()}
            elif inner:
                # A password is text, whatever it contains.
                login = changes.setdefault(key, self.outline.to_stored()[key])
                login[inner[0]] = escape(_text(value))
            else:
                changes[key] = value
        return resolve_run(self.outline.with_overrides(changes), given, os.environ, self._args)


def digest(spec: JobSpec, bundle: Bundle | None, salt: str) -> str:
    """Fingerprint a spec and its files for the state. It holds secrets, so the hash is salted and slow."""
    text = json.dumps([spec.to_stored(), bundle and bundle.id], sort_keys=True)
    return hashlib.pbkdf2_hmac("sha256", text.encode(), salt.encode(), _DIGEST_ROUNDS).hex()


def _is_pending(value: object) -> bool:
    return isinstance(value, Output | Awaitable)


def _text(value: object) -> str:
    # Pulumi delivers every number as a float.
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
