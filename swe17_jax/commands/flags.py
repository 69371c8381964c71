"""absl flags, derived from a frozen config dataclass."""

import sys
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

from absl import flags

from swe17_jax.errors import InputError, require
from swe17_jax.options import flatten, override, settings

T = TypeVar("T")

_BOM = "\ufeff"
_DEFINE: dict[Any, Callable[..., Any]] = {
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
}


def parse(title: str, argv: list[str], config: T, defaults: Callable[[dict[str, Any]], T] | None = None) -> T:
    """Returns `config` with the flags laid over it. `defaults` may pick another base from the flags given."""
    values = flags.FlagValues()
    values.set_gnu_getopt()
    for setting in settings(config):
        _DEFINE[setting.type](setting.name, setting.value, setting.help, flag_values=values)
    if "engine.kind" in values:
        flags.DEFINE_alias("engine", "engine.kind", flag_values=values)
    flags.DEFINE_boolean("help", False, "Shows the flags.", flag_values=values, short_name="h")
    try:
        # absl leaves a flag file's byte order mark on its first line, which may be blank or a comment.
        lines = [line for line in values.read_flags_from_files(argv) if not _is_marked_comment(line)]
        extra = values(["swe17", *(line.removeprefix(_BOM) for line in lines)])[1:]
    except (flags.Error, UnicodeDecodeError) as error:
        raise InputError(str(error)) from None
    require(not extra, f"unexpected argument {extra[:1]}; flags are written --name=value")
    given = {name: values[name].value for name in flatten(config) if values[name].present}
    base = defaults(given) if defaults else config
    if values.help:
        print(_help(title, base))
        sys.exit(0)
    return override(base, given)


def _is_marked_comment(line: str) -> bool:
    return line.startswith(_BOM) and line[1:2] in ("", "#", "/")


def _help(title: str, config: Any) -> str:
    lines = [title, "", "--flagfile=FILE", "    Reads more flags from a file, one a line."]
    for setting in settings(config):
        default = str(setting.value).lower() if setting.type is bool else repr(setting.value)
        choices = f" One of: {', '.join(setting.choices)}." if setting.choices else ""
        lines.append(f"--{setting.name} (default: {default})")
        lines.append(textwrap.indent(textwrap.fill(setting.help + choices, 96), "    "))
    return "\n".join(lines)
