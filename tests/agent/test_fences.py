"""A call runs whole, or gets an error and changes nothing."""

import pytest

from swe17_jax.agent import Environment, ToolError
from swe17_jax.agent.one_turn import OneTurnPrompt
from swe17_jax.agent.tool_calls import fenced, qwen_coder
from swe17_jax.agent.tools import tools_of
from tests.agent.scripted import SUBMIT, play

TOOLS = tools_of(Environment)
NAMED, BARE = "Use:\n```python\nf()\n```\nDone.", "Use:\n```\nf()\n```\nDone."


def body(reply):
    (call,) = fenced(TOOLS, reply)
    return list(call.arguments.values())[-1].strip()


@pytest.mark.parametrize("command", ["cat > a.md <<'END'\n{}\nEND\nls", "echo '\n{}\n' > a.md"])
def test_a_command_that_holds_a_block(command):
    assert body(f"```bash\n{command.format(NAMED)}\n```") == command.format(NAMED)
    assert body(f"````bash\n{command.format(BARE)}\n````") == command.format(BARE)
    with pytest.raises(ToolError, match="longer fences"):
        body(f"```bash\n{command.format(BARE)}\n```")


def test_a_file_that_holds_a_block():
    assert body(f"```edit a.md\n{NAMED}\n```") == NAMED
    with pytest.raises(ToolError, match="longer fences"):
        body(f"```edit a.md\n{BARE}\n```")
    with pytest.raises(ToolError, match="not closed"):
        body(f"```edit a.md\n{NAMED}\n")
    reply = f"a.md\n```\n{NAMED}\n```\n\nb.py\n```\nx\n```"
    assert OneTurnPrompt("", "", "```", ("a.md", "b.py")).edits(reply) == {
        "a.md": f"{NAMED}\n",
        "b.py": "x\n",
    }


def test_imagined_output_after_a_whole_command_is_ignored():
    assert body("```bash\ncat <<END # it's\nit's\nEND\n```\nIt prints:\n```\nit's\n```").endswith("END")


@pytest.mark.parametrize(
    "parameters",
    [
        "<parameter=text>\na </parameter> b\n</parameter>\n",
        "<parameter=text>\na\n</parameter>\n</function>\nb\n</parameter>\n",
        "<parameter=text>\nnew\n<parameter=old>\nold\n</parameter>\n",
    ],
)
def test_a_value_that_would_be_cut_at_a_tag_is_refused(parameters):
    with pytest.raises(ToolError):
        qwen_coder(f"<function=edit>\n<parameter=path>\na\n</parameter>\n{parameters}</function>")


@pytest.mark.parametrize("start", ["```bash\ncat > a.md <<END\nUse:\n", "```edit a.md\nUse:\n"])
def test_a_reply_that_is_cut_inside_an_inner_block_changes_nothing(start):
    played = play(f"{start}```\n{'f()' * 50}\n```\nEND\n```", SUBMIT, max_tokens=60)
    assert "cut off" in played.shown[0] and played.episode.reason == "no_code"
