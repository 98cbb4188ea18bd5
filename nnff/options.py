"""The base of validated options, from which flags, config keys and keywords derive."""

import difflib
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nnff.errors import InputError


def declare_option(
    default: Any, description: str, *, metavar: str, expected: str = "text"
) -> Any:
    """Return a field. `expected` completes the error message "..., but must be"."""
    extra: dict[str, Any] = {"metavar": metavar, "expected": expected}
    return Field(default, description=description, json_schema_extra=extra)


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class Options(BaseModel):
    """Immutable options. `model_fields_set` holds the names that the user gave.

    A value of None counts as not given. An invalid name or value raises `InputError`.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True
    )

    def __init__(self, /, **values: Any) -> None:
        names = type(self).model_fields
        for name in values.keys() - names.keys():
            matches = difflib.get_close_matches(name, names, n=1)
            remedy = (
                f"Did you mean {matches[0]}?"
                if matches
                else f"The settings are: {', '.join(names)}."
            )
            raise InputError(f"there is no setting {name!r}. {remedy}")
        try:
            super().__init__(**{k: v for k, v in values.items() if v is not None})
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            raise InputError(
                f"{format_flag(name)} is {values[name]!r}, but must be "
                f"{self.get_metadata(name)['expected']}."
            ) from None

    @classmethod
    def get_metadata(cls, name: str) -> dict[str, Any]:
        """Return the `metavar` and `expected` texts of the option `name`."""
        metadata = cls.model_fields[name].json_schema_extra
        assert isinstance(metadata, dict)
        return metadata

    def with_values(self, **values: Any) -> Self:
        """Return a copy with values that nnff chose, which do not count as given."""
        assert values.keys() <= type(self).model_fields.keys()
        return self.model_construct(self.model_fields_set, **dict(self) | values)

    def to_dict(self) -> dict[str, Any]:
        """Return the options that have a value, as plain TOML or JSON data."""
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in self
            if value is not None
        }
