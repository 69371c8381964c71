"""What an agent can do, and how that is rewarded. A plug-in is a subclass."""

from typing import ClassVar

from swe17_jax.agent.tools import ToolError
from swe17_jax.records import Grade, Message, Task
from swe17_jax.sandbox.config import MAX_COMMAND_BYTES
from swe17_jax.sandbox.workspace import Workspace

_LISTED_FILES = 20


class Environment:
    """A shell and an editor in the task's workspace. Subclass it for your own tools, prompt or reward.

    One is made for each episode, and called from one thread. The model is shown each tool's docstring.
    """

    tools: ClassVar[tuple[str, ...]] = ("bash", "edit", "submit")  # the methods that the model may call

    def __init__(self, task: Task, workspace: Workspace) -> None:
        self.task = task
        self.workspace = workspace
        self.done = False  # a tool sets this to end the episode
        self.messages: list[Message] = []  # the whole conversation, by the time that `reward` is called

    @classmethod
    def prompt(cls, task: Task) -> str | list[Message]:
        """What the model is told at the start of every context: the user's request, or whole messages."""
        if task.image:
            folder = task.workdir or "the current one"
            return (
                f"{task.prompt}\n\nYour folder is {folder}. In this container, background processes do last."
            )
        paths = sorted(task.files, key=lambda path: (path.startswith("."), path.count("/"), path))
        more = f", and {len(paths) - _LISTED_FILES} more" if len(paths) > _LISTED_FILES else ""
        return f"{task.prompt}\n\nFiles in your folder: {', '.join(paths[:_LISTED_FILES]) or 'none'}{more}."

    def bash(self, command: str) -> str:
        """Runs a shell command in your folder. Files last; variables and background processes do not."""
        if len(command.encode()) > MAX_COMMAND_BYTES:
            raise ToolError(f"the command is longer than {MAX_COMMAND_BYTES} bytes")
        outcome = self.workspace.run(["bash", "-c", f"exec 2>&1; {command}"])
        ending = "timed out" if outcome.timed_out else f"exit status {outcome.exit_code}"
        output = outcome.stdout + outcome.stderr
        return f"{output.rstrip()}\n[{ending}]".lstrip("\n")

    def edit(self, path: str, text: str, old: str = "") -> str:
        """Writes the text as a whole file or, if `old` is given, in place of its one occurrence there."""
        folder = self.task.workdir or "/workspace"  # as the model sees it in the shell
        path = path.removeprefix(f"{folder}/").removeprefix("./")
        if old:
            before = self.workspace.read(path)
            if (count := before.count(old)) != 1:
                raise ToolError(f"`old` occurs {count} times in {path}, not once")
            text = before.replace(old, text)
        self.workspace.write(path, text)
        return f"Wrote {path}."

    def submit(self) -> str:
        """Ends your work, and has the files tested."""
        self.done = True
        return "Submitted."

    def reward(self, grade: Grade) -> Grade:
        """The episode's grade, given that of the task's own verifier. A reward of 1 or more is a success."""
        return grade
