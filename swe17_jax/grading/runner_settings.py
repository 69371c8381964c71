"""Finds and restores the test runner's part of a shared settings file, such as pyproject.toml."""

import configparser
import json
import posixpath
import re
import tomllib

_NODE_RUNNERS = ("jest", "mocha", "ava", "vitest")
_RUNNER_SECTION = re.compile(
    r"^\[+(?:tool[.:])?(?:pytest|tox|testenv|test\]|profile).*(?:\n(?!\[).*)*", re.MULTILINE
)
_NPM_DEFAULT = 'echo "Error: no test specified" && exit 1'


def extract(path: str, text: str | None) -> object:
    """The settings that decide which tests run and how, for comparing. Import paths are left out."""
    name = posixpath.basename(path)
    try:
        if name == "package.json":
            package = json.loads(text or "{}")
            scripts = {
                k: v for k, v in package.get("scripts", {}).items() if "test" in k and v != _NPM_DEFAULT
            }
            return scripts, [package.get(runner) for runner in _NODE_RUNNERS]
        if name == "Cargo.toml":
            manifest = tomllib.loads(text or "")
            library = [manifest.get("lib", {}).get(key) for key in ("test", "doctest", "harness")]
            return (
                library,
                manifest.get("package", {}).get("autotests"),
                manifest.get("test"),
                manifest.get("profile"),
            )
        if name == "pyproject.toml":
            tools = tomllib.loads(text or "").get("tool", {})
            options = tools.get("pytest", {})
            sections = [options | options.get("ini_options", {}), tools.get("tox", {})]
        else:
            parser = configparser.RawConfigParser(strict=False)
            parser.read_string(text or "")
            sections = [dict(parser[each]) for each in parser if re.search("pytest|testenv", each)]
    except (ValueError, TypeError, AttributeError, RecursionError, configparser.Error):
        return text
    ignored = ("pythonpath", "ini_options")
    return [(key, value) for section in sections for key, value in section.items() if key not in ignored]


def restore(path: str, new: str, old: str) -> str | None:
    """The text `new` with the runner's settings of `old`, or None if they cannot be separated."""
    if path.endswith(".json"):
        try:
            ours, theirs = json.loads(old or "{}"), json.loads(new)
            scripts = {name: text for name, text in theirs.get("scripts", {}).items() if "test" not in name}
            scripts |= {name: text for name, text in ours.get("scripts", {}).items() if "test" in name}
            merged = theirs | {name: ours.get(name) for name in _NODE_RUNNERS} | {"scripts": scripts}
        except (ValueError, TypeError, AttributeError, RecursionError):
            return None
        text = json.dumps({name: value for name, value in merged.items() if value is not None}, indent=2)
    else:
        text = "\n".join([_RUNNER_SECTION.sub("", new), *_RUNNER_SECTION.findall(old)])
    return text if extract(path, text) == extract(path, old) else None
