"""docs/flags.md is every command's --help, so no flag changes unseen. RECORD=1 rewrites it."""

import os
import re
from pathlib import Path

import pytest

from swe17_jax.commands import COMMANDS, dispatch
from swe17_jax.config import RunConfig
from swe17_jax.options import Scope, settings

PAGE = Path(__file__).parents[2] / "docs/flags.md"
TASKS = "import", "synth", "check", "harden", "calibrate", "demonstrate", "grade"
HEAD = """# Flags

Every command also takes `--flagfile=FILE` and `--help`. The defaults are the default preset's;
`swe17 run --preset=tiny --help` gives another's. [Commands](commands.md) says what each does.

A run stores its settings and keeps them, with two exceptions.

A resumed run may change these, and stores the new values: {changeable}.
A task file may move, but must hold the same tasks.

These are never stored, so give them on each machine and each time: {local}.
"""


def flags_of(command, capsys):
    with pytest.raises(SystemExit):
        dispatch([*command.split(), "--help"])
    found = re.findall(r"^(--\S+) \(default: (.*)\)\n((?:    .*\n)+)", capsys.readouterr().out, re.MULTILINE)
    return [(name, default.strip("'"), " ".join(text.split())) for name, default, text in found]


def names_with(scope):
    return ", ".join(f"`--{setting.name}`" for setting in settings(RunConfig()) if setting.scope is scope)


def test_the_page_is_current(capsys):
    lines, first = [HEAD.format(changeable=names_with(Scope.CHANGEABLE), local=names_with(Scope.LOCAL))], {}
    for command in [name for name in COMMANDS if name != "tasks"] + [f"tasks {name}" for name in TASKS]:
        flags, known = flags_of(command, capsys), {}
        for flag in flags:
            if first.setdefault(flag, command) != command:
                known.setdefault(first[flag], {})[re.sub(r"\..*", ".*", flag[0])] = None
        lines.append(f"## {command}\n")
        lines += [
            f"As for `{other}`: {', '.join(f'`{n}`' for n in names)}.\n" for other, names in known.items()
        ]
        if own := [flag for flag in flags if first[flag] == command]:
            rows = (f"| `{name}` | {default and f'`{default}`'} | {text} |\n" for name, default, text in own)
            lines.append("| Flag | Default | Meaning |\n|---|---|---|\n" + "".join(rows))
    if os.environ.get("RECORD"):
        PAGE.write_text("\n".join(lines), "utf-8")
    assert PAGE.read_text("utf-8") == "\n".join(lines)
