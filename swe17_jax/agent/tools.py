"""A method as a tool: its signature is the schema, and its docstring the description."""

import contextlib
import dataclasses
import inspect
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from swe17_jax.errors import InputError, require

Schema = Mapping[str, Any]  # of a tool, as chat templates take it

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_PYTHON_WORDS = {"None": None, "True": True, "False": False}  # as some templates write them


class ToolError(InputError):
    """The model's own mistake. It is shown the message, and the episode goes on."""


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of a tool, as parsed from a reply."""

    name: str
    arguments: Mapping[str, Any]
    id: str = ""  # in formats where a result names its call


class Signature:
    """What a model is told of a tool."""

    def __init__(self, schema: Schema) -> None:
        function = schema["function"]
        parameters = function.get("parameters") or {}
        self.schema = schema
        self.name = function["name"]
        self.description = function.get("description") or ""
        self.parameters: Mapping[str, Any] = parameters.get("properties") or {}
        self.required: list[str] = list(parameters.get("required") or ())

    def typed(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Some formats have nothing but text. An argument of another type is then read as JSON."""
        return {name: self._from_text(name, value) for name, value in arguments.items()}

    def _from_text(self, name: str, value: Any) -> Any:
        if isinstance(value, str) and not _may_be_text(self.parameters.get(name)):
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                return _PYTHON_WORDS[value] if value in _PYTHON_WORDS else msgspec.json.decode(value)
        return value


def _may_be_text(schema: Any) -> bool:
    if not isinstance(schema, Mapping):
        return True
    if isinstance(choices := schema.get("anyOf") or schema.get("oneOf"), list):
        return any(map(_may_be_text, choices))
    return "string" in str(schema.get("type", "string"))  # a name, or a list of them


def make_schema(name: str, description: str, properties: Mapping[str, Any], required: list[str]) -> Schema:
    """A tool's schema in OpenAI's format."""
    parameters = {"type": "object", "properties": properties, "required": required}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _describe(annotation: Any) -> dict[str, Any] | None:
    """A parameter's JSON schema, spelled as transformers spells it. None if it can have none."""
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType) and len(inner) == 2 and types.NoneType in inner:
        described = _describe(inner[1] if inner[0] is types.NoneType else inner[0])
        return described and described | {"nullable": True}
    if origin is list:
        items = _describe(inner[0]) if len(inner) == 1 else None
        return items and {"type": "array", "items": items}
    return {"type": _JSON_TYPES[annotation]} if origin is None and annotation in tuple(_JSON_TYPES) else None


class Tool(Signature):
    """A method of an environment that the model may call."""

    def __init__(self, name: str, method: Callable[..., str]) -> None:
        description = inspect.getdoc(method) or ""
        require(description, f"the tool {name} has no docstring, which is all that the model is told of it")
        require(not inspect.iscoroutinefunction(method), f"the tool {name} is async; it runs in a thread")
        _, *parameters = inspect.signature(method, eval_str=True).parameters.values()
        properties = {p.name: _describe(p.annotation) for p in parameters}
        for p in parameters:
            require(
                properties[p.name] and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY),
                f"the tool {name}'s parameter {p.name} must be annotated str, int, float or bool, "
                "or as a list of one of those, each with or without `| None`",
            )
        required = [p.name for p in parameters if p.default is p.empty]
        super().__init__(make_schema(name, description, properties, required))
        self._types = {p.name: p.annotation for p in parameters}

    def check(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Converts a call's arguments to the method's types, or raises ToolError."""

        def refuse(cause: object) -> ToolError:
            return ToolError(f"bad arguments for {self.name}: {cause}")

        if not isinstance(arguments, Mapping):
            raise refuse("they are not an object")
        if unknown := [name for name in arguments if name not in self._types]:
            raise refuse(f"unknown field `{unknown[0][:40]}`")
        if missing := [name for name in self.required if name not in arguments]:
            raise refuse(f"missing required field `{missing[0]}`")
        checked = {}
        for name, value in self.typed(arguments).items():
            try:
                checked[name] = msgspec.convert(value, self._types[name], strict=False)
            except msgspec.ValidationError as error:
                raise refuse(f"`{name}`: {error}") from None
        return checked


def tools_of(environment: Any) -> dict[str, Tool]:
    """The tools that an `Environment` class lists, by name."""
    for name in environment.tools:
        require(
            re.fullmatch(r"\w+", name) and inspect.isfunction(getattr(environment, name, None)),
            f"{environment.__name__}.tools lists {name!r}, which is not one of its methods",
        )
    return {name: Tool(name, getattr(environment, name)) for name in environment.tools}
