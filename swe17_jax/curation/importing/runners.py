"""How the repositories of SWE-bench and SWE-smith run their tests, which most of their rows do not say."""

import dataclasses
import posixpath
import shlex
from collections.abc import Callable, Sequence

_MAX_ARGUMENT_BYTES = 50_000


@dataclasses.dataclass(frozen=True)
class Runner:
    """A repository's test command, and the format of its output."""

    command: str  # {tests} stands for the test files
    report: str
    suffix: str = ""  # of the files that it takes
    argument: Callable[[str], str] = str  # what it calls such a file

    def command_for(self, paths: Sequence[str]) -> str:
        """The command that runs these test files."""
        named = (self.argument(path) for path in paths if path.endswith(self.suffix))
        arguments = shlex.join(dict.fromkeys(f"./{name}" if name.startswith("-") else name for name in named))
        # With none named, the whole suite runs.
        return self.command.replace(
            "{tests}", arguments if len(arguments.encode()) <= _MAX_ARGUMENT_BYTES else ""
        )


def _python(command: str, report: str, argument: Callable[[str], str] = str) -> Runner:
    return Runner(f"source /opt/miniconda3/bin/activate testbed; {command}", report, ".py", argument)


def _django_label(path: str) -> str:
    return path.removeprefix("tests/").removesuffix(".py").replace("/", ".")


_CARGO = Runner("cargo test --offline --workspace --no-fail-fast", "cargo")
_SWEBENCH = {
    _python("pytest -rA {tests}", "pytest"): """
        astropy/astropy marshmallow-code/marshmallow matplotlib/matplotlib mwaskom/seaborn pallets/flask
        psf/requests pvlib/pvlib-python pydata/xarray pydicom/pydicom pylint-dev/astroid pylint-dev/pylint
        pytest-dev/pytest pyvista/pyvista scikit-learn/scikit-learn sqlfluff/sqlfluff""",
    # Old versions of Django are installed as a copy, which PYTHONPATH overrides.
    _python(
        'LC_ALL=C.UTF-8 PYTHONIOENCODING=utf8 PYTHONPATH="$PWD" '
        "python tests/runtests.py --verbosity 2 --settings=test_sqlite --parallel 1 {tests}",
        "unittest",
        _django_label,
    ): "django/django",
    _python("tox --current-env -epy39 -v -- -rA {tests}", "pytest"): "sphinx-doc/sphinx",
    _python(
        "PYTHONWARNINGS=ignore::UserWarning,ignore::SyntaxWarning python bin/test -C --verbose {tests}",
        "sympy",
    ): "sympy/sympy",
    Runner("go test -v {tests}", "go", "_test.go", lambda path: f"./{posixpath.dirname(path)}"): """
        caddyserver/caddy gin-gonic/gin gohugoio/hugo hashicorp/terraform prometheus/prometheus""",
    _CARGO: """
        astral-sh/ruff burntsushi/ripgrep nushell/nushell sharkdp/bat tokio-rs/axum tokio-rs/tokio
        uutils/coreutils""",
    Runner('for file in {tests}; do vendor/bin/phpunit --testdox "$file"; done', "phpunit", "Test.php"): """
        briannesbitt/carbon laravel/framework php-cs-fixer/php-cs-fixer phpoffice/phpspreadsheet""",
}
SWEBENCH = {repo: runner for runner, repos in _SWEBENCH.items() for repo in repos.split()}

# By the repository's name, or else by the suffix of a file that has the bug.
SWESMITH = {
    ".py": _python("pytest --disable-warnings --tb=no --verbose {tests}", "pytest"),
    ".go": Runner("go test -v ./...", "go"),
    ".rs": _CARGO,
    "mido__mido": _python("pytest --disable-warnings --tb=no --verbose -c /dev/null", "pytest"),
    "pydantic__pydantic": _python(
        "/root/.local/bin/uv run --no-sync pytest --tb=no --verbose {tests}", "pytest"
    ),
    "tornadoweb__tornado": _python("python -m tornado.test --verbose", "unittest"),
    "un33k__python-slugify": _python("python test.py --verbose", "unittest"),
}

# The official harness's parsers, by the name after parse_log_, that are not named as our reports are.
_PYTEST = "astroid astropy flask marshmallow matplotlib pvlib pydicom pylint pytest_options pytest_v2 pyvista"
PARSERS = {
    **dict.fromkeys(f"{_PYTEST} requests scikit seaborn sphinx sqlfluff xarray".split(), "pytest"),
    "django": "unittest",
    "gotest": "go",
    "gradle_custom": "gradle",
}
