"""The base of every model: short forms, nulls, storing and overriding."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    SerializationInfo,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from gpufleet.spec.problems import InvalidConfiguration, Misfit, UnknownKey, advise, explain

MASK = "**********"


class Model(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, coerce_numbers_to_str=True, hide_input_in_errors=True
    )

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        """Turn the short forms that this model has into its mapping. Anything else passes through."""
        return value

    @model_validator(mode="before")
    @classmethod
    def _prepare(cls, value: Any) -> Any:
        value = cls._long_form(value)
        if not isinstance(value, Mapping):
            return value
        fields = cls.model_fields
        prepared = {}
        for key, item in value.items():
            if key not in fields:
                prepared[key] = UnknownKey(tuple(fields))
            # Null is the same as leaving a key out, except where the default is a list or a mapping:
            # there it is a mistake, or means something of its own (`gpu: null`).
            elif item is not None or fields[key].is_required() or fields[key].default_factory:
                prepared[key] = item
        return prepared

    @model_validator(mode="after")
    def _forget_defaults_asked_for(self) -> Self:
        # `max_duration: true` asks for the default, and so does not count as written.
        fields = type(self).model_fields
        self.model_fields_set.difference_update(
            [key for key in self.model_fields_set if getattr(self, key) is None is fields[key].default]
        )
        return self

    def to_stored(self) -> dict[str, Any]:
        """Return what was written, as JSON values. Secrets are in the clear: encrypt the result."""
        return self.model_dump(mode="json", exclude_unset=True, context={"secrets": "reveal"})

    def to_shown(self) -> dict[str, Any]:
        """Return every field as JSON values, with defaults filled and credentials masked."""
        return self.model_dump(mode="json", context={"secrets": "mask"})

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            # Not chained, as the original holds the input and so its secrets.
            raise InvalidConfiguration.listing(explain(error, stored)) from None

    def keys_changed_in(self, other: Self) -> list[str]:
        """Return the top-level keys that are written differently. A null can mean something, and so counts."""
        old, new = self.to_stored(), other.to_stored()
        return [key for key in old | new if old.get(key, ...) != new.get(key, ...)]

    def with_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Return a validated copy with top-level keys replaced. Values may be in the YAML's short forms."""
        return self.from_stored({**self.to_stored(), **overrides})


class Spec(Model):
    """A whole configuration."""

    type: str
    name: str | None = None
    """2 to 41 characters from a-z, 0-9 and -, starting with a letter."""

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        # Always counted as written, so that a stored configuration says what it is.
        return {"type": cls.model_fields["type"].default, **value} if isinstance(value, Mapping) else value


M = TypeVar("M", bound=Model)


def choose(models: Mapping[str, type[M]], value: object, key: str = "type") -> type[M]:
    """Return the model that a mapping's `key` names."""
    if not isinstance(value, Mapping):
        raise Misfit(f"Should be a mapping of `key: value` lines, one of which is {key!r}.")
    kind = value.get(key)
    if isinstance(kind, str) and kind in models:
        return models[kind]
    # The value is not repeated: this also reads credentials.
    raise Misfit(
        f"{'This key is required' if kind is None else f'Unknown {key}'}. {advise(kind, models)}", key
    )


def by_type(models: Mapping[str, type[Model]]) -> BeforeValidator:
    """Validate a union as the one member that `type` names, so that only its errors are reported."""

    def validate(value: object, info: ValidationInfo) -> object:
        if isinstance(value, tuple(models.values())):
            return value
        return choose(models, value).model_validate(value, context=info.context)

    return BeforeValidator(validate)


def _mask(text: str, info: SerializationInfo) -> str:
    return MASK if (info.context or {}).get("secrets") == "mask" else text


Sensitive = Annotated[str, PlainSerializer(_mask)]
