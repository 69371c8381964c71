"""The time of one episode against its number of turns, in a context and a cache of fixed size.

    python experiments/measurements/long_episode.py experiments/results/long_episode.json

The model is the long preset's, untrained: it never submits, and each reply gets an error as its observation.
"""

import asyncio
import json
import statistics
import sys
import time
from pathlib import Path

from flax.traverse_util import flatten_dict

from swe17_jax.agent.chat import ToolChat
from swe17_jax.agent.config import AgentConfig
from swe17_jax.engine.config import EngineConfig
from swe17_jax.model.hf.hub import config_of
from swe17_jax.model.transformer import random_params
from swe17_jax.presets import long
from swe17_jax.presets.long_tasks import log_tasks
from swe17_jax.run import preset
from swe17_jax.run.roles import make_player
from swe17_jax.tokenizer.text import Tokenizer


async def measure(turns: int) -> dict:
    config, files, task = preset("long"), long.model_files(), log_tasks()[0][0]
    limits = AgentConfig(turns, context=448, max_tokens=16, observation_tokens=16, summary_tokens=16)
    chat = ToolChat(Tokenizer(files), long.LogReader)
    engine, agent = make_player(
        config_of(files), chat, limits, config.sampling, EngineConfig(1), config.sandbox, config.devices
    )
    await engine.update(flatten_dict(random_params(config_of(files), 0), sep="/"), 0)
    times = []
    for _ in range(4):  # the first compiles
        started = time.monotonic()
        episode = await agent.play(task, 0)
        times.append(time.monotonic() - started)
    seconds = statistics.median(times[1:])
    return {
        "turns": episode.turns,
        "compactions": len(episode.segments) - 1,
        "sampled_tokens": episode.length,
        "seconds": round(seconds, 2),
        "ms_per_token": round(1000 * seconds / episode.length, 3),
    }


if __name__ == "__main__":
    rows = [json.dumps(asyncio.run(measure(turns))) for turns in (50, 200, 800)]
    Path(sys.argv[1]).write_text("[\n" + ",\n".join(rows) + "\n]\n")
