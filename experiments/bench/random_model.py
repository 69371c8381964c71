"""Writes random weights in SmolLM2-135M's shape, with a tokenizer fitted to the benchmark's prompts.

python -m experiments.bench.random_model NEW_FOLDER
"""

import json
import sys
from pathlib import Path

import jax

from experiments.bench.parts import repair_text
from swe17_jax.model.hf.export import write_model
from swe17_jax.model.hf.hub import config_of
from swe17_jax.model.transformer import random_params
from swe17_jax.presets.default import repair_tasks
from swe17_jax.presets.small_model import model_files
from swe17_jax.sync.chunks import PUBLISHED

SHAPE = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}


def main(folder: str) -> None:
    files = model_files(map(repair_text, repair_tasks()[0]), vocab_size=49_152)
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | SHAPE).encode()
    params = jax.tree.map(lambda x: x.astype(PUBLISHED), random_params(config_of(files), seed=0))
    write_model(Path(folder), files, config_of(files), params)


if __name__ == "__main__":
    main(*sys.argv[1:])
