"""Tells from a file's path what it is for: a test, source code, a build file or a test runner's settings."""

import posixpath
import re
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
_BUILD_FILES = {  # each with the programs that read it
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


def is_test(path: str) -> bool:
    """Whether it is in a folder of tests or is named like a test."""
    return is_in_tests(path) or is_named_as_test(path)


def is_in_tests(path: str) -> bool:
    """Whether it is in a folder of tests, such as tests/."""
    return bool(_TEST_FOLDER.search(path))


def is_named_as_test(path: str) -> bool:
    """Whether its name is that of a test, such as test_x.py or x.spec.ts."""
    return bool(_TEST_NAME.search(path))


def runs_at_startup(path: str) -> bool:
    """Whether Python or pytest loads it without being asked, as with sitecustomize.py."""
    return bool(_STARTUP.search(path))


def is_source(path: str) -> bool:
    """Whether it is neither a test, a start-up file nor a cache."""
    return not (is_test(path) or runs_at_startup(path) or "__pycache__" in path.split("/"))


def is_python_source(path: str) -> bool:
    """Whether it is a Python file of the program itself."""
    return path.endswith(".py") and is_source(path)


def is_code(path: str) -> bool:
    """Whether its suffix is that of a programming language."""
    return bool(_CODE.fullmatch(path))


def is_settings(path: str) -> bool:
    """Whether the whole file belongs to a test runner, as pytest.ini does."""
    return bool(_SETTINGS.search(path))


def is_shared_settings(path: str) -> bool:
    """Whether a part of it may configure a test runner, as with pyproject.toml."""
    return posixpath.basename(path) in _SHARED_SETTINGS and is_source(path) and not is_settings(path)


def is_build_file(path: str, words: Collection[str]) -> bool:
    """Whether it is a build file that a command with these words reads, as `make` reads a Makefile."""
    return any(program in words for program in _BUILD_FILES.get(posixpath.basename(path), ()))


def runs_scripts(path: str, words: Collection[str]) -> bool:
    """Whether it is the package.json whose scripts a command with these words runs."""
    return path == "package.json" and any(program in words for program in ("npm", "yarn", "pnpm"))


def commands_in(path: str, text: str) -> str:
    """The part of a script or a build file that may run the tests."""
    if path == "package.json":
        return "\n".join(re.findall(r'"(?:pre|post)?test[\w:-]*"\s*:\s*"((?:\\.|[^"\\])*+)"', text))
    return text
