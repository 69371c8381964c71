"""One more tool, and a reward that is stricter than the task's own.

swe17 run --plugin=examples/plugin.py:Tidy --agent.max_turns=10 --model=MODEL
"""

from swe17_jax.agent import Environment, Grade, ToolError


class Tidy(Environment):
    tools = (*Environment.tools, "search")

    def search(self, text: str, most: int = 20) -> str:
        """Lists the lines in your folder that hold the text."""
        if not text.strip():
            raise ToolError("give some text to search for")
        found = self.workspace.run(["grep", "-rnF", "--", text.strip(), "."])
        return "\n".join(found.stdout.splitlines()[:most]) or "Nothing found."

    def reward(self, grade: Grade) -> Grade:
        added = self.workspace.changes().keys() - self.task.files.keys() if grade.reward else ()
        return Grade(0.5, "untidy") if added else grade
