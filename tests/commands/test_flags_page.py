"""docs/flags.md is every command's --help, so no flag changes unseen. RECORD=1 rewrites it."""

import os
import re
from pathlib import Path

import pytest

from swe17_jax.commands import COMMANDS, dispatch

PAGE = Path(__file__).parents[2] / "docs/flags.md"
TASKS = "import", "synth", "check", "harden", "calibrate", "demonstrate", "grade"
HEAD = """# Flags

Every command also takes `--flagfile=FILE` and `--help`. The defaults are the default preset's;
`swe17 run --preset=tiny --help` gives another's. [Commands](commands.md) says what each does.
"""


def flags_of(command, capsys):
    with pytest.raises(SystemExit):
        dispatch([*command.split(), "--help"])
    found = re.findall(r"^(--\S+) \(default: (.*)\)\n((?:    .*\n)+)", capsys.readouterr().out, re.MULTILINE)
    return [(name, default.strip("'"), " ".join(text.split())) for name, default, text in found]


def test_the_page_is_current(capsys):
    lines, first = [HEAD], {}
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
