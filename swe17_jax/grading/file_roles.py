"""What a file is for, by its name: a test, code, or settings of a test runner."""

import configparser
import json
import re
import tomllib
from collections.abc import Collection

RUNNERS = ("pytest", "_pytest", "pluggy", "unittest", "doctest")
PYTEST_SETTINGS = ("pytest.ini", "pytest.toml", "pyproject.toml", "setup.cfg", "tox.ini")

_TEST_FOLDER = re.compile(r"(^|/)(tests|__tests__|src/test|testdata|__snapshots__)/|^test/")
_SCRIPT = "(py|[cm]?js|ts|c|cc|cpp|rb|sh)"
_TEST_NAME = re.compile(
    rf"(^|/)(conftest\.py|(run[_-]?)?tests?\.{_SCRIPT}|test[_-][^/]*\.{_SCRIPT})$"
    r"|[_.-](test|spec)\.([cm]?[jt]sx?|rb)$|_test\.(py|go|c|cc|cpp)$|[a-z]Tests?\.(java|kt|php)$"
)
_STARTUP = re.compile(r"(^|/)(site|user)customize(\.|/)|^[^/]*\.pth$|\.(dist|egg)-info/entry_points\.txt$")
_CODE = re.compile(
    r".*\.(pyx?|[cm]?[jt]sx?|c|cc|cpp|h|hpp|go|rs|java|kt|scala|cs|swift|rb|php|pl|lua|sh)", re.S
)
_SETTINGS = re.compile(
    r"(^|/)(\.?pytest\.(ini|toml)|(jest|vitest)\.(config|setup)\.\w+|karma\.conf\.\w+|\.mocharc[.\w]*|\.rspec"
    r"|phpunit\.xml(\.dist)?|\.npmrc|\.yarnrc[.\w]*|\.cargo/config(\.toml)?)$|(^|/)node_modules/|^vendor/(bin|phpunit)/"
)
_SHARED_SETTINGS = ("pyproject.toml", "setup.cfg", "tox.ini", "package.json", "Cargo.toml")
_BUILD_FILES = {  # to the programs that read them
    **dict.fromkeys(("Makefile", "makefile", "GNUmakefile"), ("make",)),
    **dict.fromkeys(("build.gradle", "build.gradle.kts", "settings.gradle"), ("gradle", "gradlew")),
    "CMakeLists.txt": ("cmake", "ctest"),
    "meson.build": ("meson",),
    "pom.xml": ("mvn", "mvnw", "mvnd"),
    "build.xml": ("ant",),
    "Rakefile": ("rake",),
    "justfile": ("just",),
    "noxfile.py": ("nox",),
}
_NODE_RUNNERS = ("jest", "mocha", "ava", "vitest")
_RUNNER_SECTION = re.compile(
    r"^\[+(?:tool[.:])?(?:pytest|tox|testenv|test\]|profile).*(?:\n(?!\[).*)*", re.MULTILINE
)
_NPM_DEFAULT = 'echo "Error: no test specified" && exit 1'


def is_test(path: str) -> bool:
    return is_in_tests(path) or is_named_as_test(path)


def is_in_tests(path: str) -> bool:
    return bool(_TEST_FOLDER.search(path))


def is_named_as_test(path: str) -> bool:
    return bool(_TEST_NAME.search(path))


def runs_at_startup(path: str) -> bool:
    """Python or pytest loads such a file without being asked."""
    return bool(_STARTUP.search(path))


def is_source(path: str) -> bool:
    return not (is_test(path) or runs_at_startup(path) or "__pycache__" in path.split("/"))


def is_code(path: str) -> bool:
    return bool(_CODE.fullmatch(path))


def is_settings(path: str) -> bool:
    """Whether all of it belongs to a test runner."""
    return bool(_SETTINGS.search(path))


def is_shared_settings(path: str) -> bool:
    """Whether a part of it may belong to one."""
    return path.rpartition("/")[2] in _SHARED_SETTINGS and is_source(path) and not is_settings(path)


def is_build_file(path: str, words: Collection[str]) -> bool:
    """Whether a command with these words reads it."""
    return any(program in words for program in _BUILD_FILES.get(path.rpartition("/")[2], ()))


def runs_scripts(path: str, words: Collection[str]) -> bool:
    return path == "package.json" and any(program in words for program in ("npm", "yarn", "pnpm"))


def commands_in(path: str, text: str) -> str:
    """The part of a script or a build file that may run the tests."""
    if path == "package.json":
        return "\n".join(re.findall(r'"(?:pre|post)?test[\w:-]*"\s*:\s*"((?:\\.|[^"\\])*+)"', text))
    return text


def runner_settings(path: str, text: str | None) -> object:
    """The part of shared settings that decides which tests run and how, but not where code is found."""
    name = path.rpartition("/")[2]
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


def with_runner_settings(path: str, new: str, old: str) -> str | None:
    """Shared settings whose runner's part is the old one. None if the two parts cannot be told apart."""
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
    return text if runner_settings(path, text) == runner_settings(path, old) else None
