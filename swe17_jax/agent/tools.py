"""A method as a tool: its signature is the schema, and its docstring the description."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from swe17_jax.errors import InputError, require

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


class ToolError(InputError):
    """The model's own mistake. It is shown the message, and the episode goes on."""


@dataclasses.dataclass(frozen=True)
class Call:
    name: str
    arguments: Mapping[str, Any]
    id: str = ""  # in formats where a result names its call


class Tool:
    def __init__(self, name: str, method: Callable[..., str]) -> None:
        self.name, self.description = name, inspect.getdoc(method) or ""
        require(
            self.description, f"the tool {name} has no docstring, which is all that the model is told of it"
        )
        require(not inspect.iscoroutinefunction(method), f"the tool {name} is async; it runs in a thread")
        _, *parameters = inspect.signature(method, eval_str=True).parameters.values()
        for p in parameters:
            require(
                p.annotation in _JSON_TYPES and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY),
                f"the tool {name}'s parameter {p.name} must be annotated str, int, float or bool",
            )
        self.types = {p.name: p.annotation for p in parameters}
        self.required = [p.name for p in parameters if p.default is p.empty]
        self._arguments = msgspec.defstruct(
            name,
            [(p.name, p.annotation, *([] if p.default is p.empty else [p.default])) for p in parameters],  # type: ignore[misc]
            forbid_unknown_fields=True,
            kw_only=True,
        )

    @property
    def schema(self) -> dict[str, Any]:
        """As chat templates take it."""
        properties = {name: {"type": _JSON_TYPES[kind]} for name, kind in self.types.items()}
        parameters = {"type": "object", "properties": properties, "required": self.required}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}

    def check(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Numbers and booleans may come as text, as some formats have nothing else."""
        try:
            return msgspec.structs.asdict(msgspec.convert(arguments, self._arguments, strict=False))
        except msgspec.ValidationError as error:
            raise ToolError(f"bad arguments for {self.name}: {error}") from None


def tools_of(environment: Any) -> dict[str, Tool]:
    for name in environment.tools:
        require(
            re.fullmatch(r"\w+", name) and inspect.isfunction(getattr(environment, name, None)),
            f"{environment.__name__}.tools lists {name!r}, which is not one of its methods",
        )
    return {name: Tool(name, getattr(environment, name)) for name in environment.tools}
