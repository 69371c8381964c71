"""The tiny preset: a model made on the spot learns to repair one wrong arithmetic operation."""

import functools

from swe17_jax.agent.one_turn import demonstration, one_turn_prompt
from swe17_jax.distributed.config import DeviceConfig
from swe17_jax.model.transformer import Params
from swe17_jax.presets import small_model
from swe17_jax.presets.tiny_tasks import arithmetic_tasks, careless_demonstrations
from swe17_jax.progress import say
from swe17_jax.run.preset_type import Preset, SmallModel
from swe17_jax.tokenizer.text import Tokenizer
from swe17_jax.train.packing import from_demonstration

WARM_START_STEPS = 300


def model_files() -> dict[str, bytes]:
    """The model's config, and a tokenizer fitted to the tasks."""
    texts = (f"user\n{one_turn_prompt(task).request}\nassistant\n" for task in arithmetic_tasks()[0])
    return small_model.model_files(texts, vocab_size=512)


def warm_start(
    files: dict[str, bytes], seed: int, devices: DeviceConfig, opens_block: bool = False
) -> Params:
    """Trains a model that knows the format and the skill, but mostly leaves the bug in.

    Our own agent opens the reply's code block for the model. For a harness, the model `opens_block` itself.
    """
    say("Warm-starting a small model on demonstrations that are right a third of the time")
    tokenizer, tasks = Tokenizer(files), careless_demonstrations(arithmetic_tasks()[0])
    examples = []
    for task in tasks:
        prompt, reply = demonstration(tokenizer, task)
        given = len(prompt) - (len(tokenizer.encode(one_turn_prompt(task).prefix)) if opens_block else 0)
        examples.append(from_demonstration(prompt[:given], prompt[given:] + reply))
    return small_model.teach(files, examples, WARM_START_STEPS, 16, seed, devices)


PRESET = Preset(
    settings={
        "model": "",
        "steps": 30,
        "optimizer.learning_rate": 0.001,
    },
    training_tasks=lambda sandbox: arithmetic_tasks()[0],
    held_out_tasks=lambda sandbox: arithmetic_tasks()[1],
    model=SmallModel(model_files, warm_start, functools.partial(warm_start, opens_block=True)),
)
