"""Fields of the config dataclasses, from which the command line derives its flags."""

import dataclasses
from typing import Any, TypeVar

from swe17_jax.errors import require

T = TypeVar("T")

_ACCEPTED: dict[type, Any] = {float: (int, float), bool: int}


def option(default: T, help: str, *, choices: tuple[str, ...] = ()) -> T:
    """A field with the text that `--help` shows for it."""
    return dataclasses.field(default=default, metadata={"help": help, "choices": choices})


def flatten(config: Any) -> dict[str, Any]:
    """The values of a nested config under their dotted flag names."""
    return {name: value for name, _, value in leaves(config)}


def leaves(config: Any, prefix: str = "") -> list[tuple[str, dataclasses.Field, Any]]:
    """Dotted name, field and value of each setting."""
    found = []
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            found += leaves(value, f"{prefix}{field.name}.")
        else:
            found.append((prefix + field.name, field, value))
    return found


def override(config: T, values: dict[str, Any]) -> T:
    """A copy with some settings changed, given by dotted name."""
    fields = {field.name: field for field in dataclasses.fields(config)}  # type: ignore[arg-type]
    changes: dict[str, Any] = {}
    nested: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        head, _, rest = name.partition(".")
        known = head in fields and (not rest or dataclasses.is_dataclass(getattr(config, head)))
        require(known, f"unknown setting {name!r}; there are: {', '.join(fields)}")
        if rest:
            nested.setdefault(head, {})[rest] = value
            continue
        kind: Any = fields[head].type
        require(
            isinstance(value, _ACCEPTED.get(kind, kind)),
            f"{name} is {value!r:.80}, not of type {kind.__name__}",
        )
        choices = fields[head].metadata.get("choices")
        require(not choices or value in choices, f"{name} is {value!r}, not one of {choices}")
        changes[head] = value
    for head, inner in nested.items():
        changes[head] = override(changes.get(head, getattr(config, head)), inner)
    return dataclasses.replace(config, **changes)  # type: ignore[type-var]
