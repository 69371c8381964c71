"""--agent.tools=functions: tools for a model too small for a shell. They work on whole Python functions."""

import re

from swe17_jax.agent import Environment, Task, ToolError, functions
from swe17_jax.grading import file_roles
from swe17_jax.grading.explanations import without_addresses
from swe17_jax.sandbox.workspace import Workspace

PASSED = "Passed."
_NO_TESTS = 5  # pytest's exit status
_MATCHES = 5  # that a search lists
_CAUSE_CHARACTERS = 80
_PYTEST = (
    "python",
    "-m",
    "pytest",
    "-xq",
    "--tb=short",
    "--assert=plain",
    "-p",
    "no:cacheprovider",
    "-oaddopts=",
)


class FunctionTools(Environment):
    """Finds, shows, rewrites and tests one function at a time. The model reads the tools' docstrings."""

    tools = ("search", "read", "edit", "test", "submit")

    def __init__(self, task: Task, workspace: Workspace) -> None:
        super().__init__(task, workspace)
        self._last_read: tuple[str, str] | None = None

    @classmethod
    def prompt(cls, task: Task) -> str:
        """The task's prompt alone, with no list of files."""
        return task.prompt

    def search(self, name: str) -> str:
        """Finds a function."""
        name = name.strip()
        found = []
        for path in self.workspace.files():
            if path.endswith(".py") and not file_roles.is_test(path):
                source = self.workspace.read(path)
                if name.rpartition(".")[2] in source:
                    found += [(path, each) for each in functions.functions(source) if name in each]
        found = [(path, each) for path, each in found if each == name] or found
        lines = [f"{path} {each}" for path, each in found[:_MATCHES]]
        if len(found) > _MATCHES:
            lines.append(f"and {len(found) - _MATCHES} more")
        return "\n".join(lines) or "Nothing found."

    def read(self, path: str, name: str) -> str:
        """Shows a function."""
        source = self.workspace.read(path)
        name = name.strip()
        if name not in functions.functions(source):
            raise ToolError(f"{path} has no function {name}")
        self._last_read = path, name
        return functions.show(source, name)

    def edit(self, code: str) -> str:  # type: ignore[override]
        """Rewrites the function last read."""
        if not self._last_read:
            raise ToolError("read a function first")
        path, name = self._last_read
        before = self.workspace.read(path)
        after = functions.replace(before, name, code)
        if functions.show(after, name) == functions.show(before, name):
            raise ToolError("that changes nothing")
        self.workspace.write(path, after)
        return "Edited."

    def test(self) -> str:
        """Runs the tests."""
        outcome = self.workspace.run(["env", "PYTHONPATH=.:src", *_PYTEST, *failing_tests(self.task)])
        if outcome.exit_code == 0:
            return PASSED
        if outcome.exit_code == _NO_TESTS:
            raise ToolError("there are no tests in your folder")
        cause = re.search(r"^E +(.*)", outcome.stdout, re.MULTILINE)
        last_line = (outcome.stdout + outcome.stderr).strip().rpartition("\n")[2]
        why = "timed out" if outcome.timed_out else cause[1] if cause else last_line
        # Addresses differ from run to run, which --lockstep could not repeat.
        return f"Failed: {without_addresses(why)[:_CAUSE_CHARACTERS]}"

    def submit(self) -> str:
        """Ends your work."""
        return super().submit()


def failing_tests(task: Task) -> list[str]:
    """Pytest's arguments for the tests in the task's `failing` field that are among the agent's files."""
    listed = task.extra.get("failing")
    # Drop their parameters, which pytest cannot always read back.
    names = (str(test).partition("[")[0] for test in listed) if isinstance(listed, list) else ()
    return [f"./{name}" for name in dict.fromkeys(names) if name.partition("::")[0] in task.files]
