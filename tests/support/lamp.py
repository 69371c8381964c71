"""The smallest repository that an agent can be trained on, and a random model that can be taught it."""

from swe17_jax.agent.function_tools import FunctionTools
from swe17_jax.agent.messages import ASK_FOR_SUMMARY
from swe17_jax.agent.tool_calls import fenced_manual
from swe17_jax.agent.tools import tools_of
from swe17_jax.model.hf import hub
from swe17_jax.model.hf.export import write_model
from swe17_jax.model.transformer import random_params
from swe17_jax.presets import small_model

CODE = "def on():\n    return True\n\n\ndef off():\n    return False\n\n\ndef lit():\n    return not off()\n"
TESTS = "from lamp import *\ndef test():\n    assert on() and not off() and lit()\n"


def write_lamp(folder):
    """Writes the repository to `folder/lamp`, and the model to `folder/model`."""
    (folder / "lamp").mkdir()
    (folder / "lamp/lamp.py").write_text(CODE)
    (folder / "lamp/test_lamp.py").write_text(TESTS)
    files = small_model.model_files([fenced_manual(tools_of(FunctionTools)), ASK_FOR_SUMMARY, CODE], 512)
    write_model(folder / "model", files, model := hub.config_of(files), random_params(model, 0))
