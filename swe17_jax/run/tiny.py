"""The tiny preset's model: made here and warm-started by SFT, so that nothing is downloaded."""

import json

import tokenizers

from swe17_jax.agent.episode import demonstration
from swe17_jax.agent.repair import brief
from swe17_jax.model.hub import config_of
from swe17_jax.model.transformer import Params, compute_dtype, random_params
from swe17_jax.progress import say
from swe17_jax.run.config import DeviceConfig
from swe17_jax.sharding import make_mesh
from swe17_jax.tasks.arithmetic import arithmetic_tasks, careless_demonstrations
from swe17_jax.tokenizer import Tokenizer
from swe17_jax.train.learner import OptimizerConfig
from swe17_jax.train.packing import from_demonstration
from swe17_jax.train.sft import fine_tune

WARM_START_STEPS = 300

_VOCAB_SIZE = 512
_START, _END = "<|start|>", "<|end|>"
_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def model_files() -> dict[str, bytes]:
    """A small Llama's config, and a byte-level tokenizer fitted to the training tasks."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=_VOCAB_SIZE,
        special_tokens=[_START, _END],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = (f"user\n{brief(task).request}\nassistant\n" for task in arithmetic_tasks()[0])
    tokenizer.train_from_iterator(texts, trainer)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": _VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 192,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
        "tie_word_embeddings": True,
        "bos_token_id": tokenizer.token_to_id(_START),
        "eos_token_id": tokenizer.token_to_id(_END),
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END, "chat_template": _TEMPLATE}
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(settings).encode(),
    }


def warm_start(files: dict[str, bytes], seed: int, devices: DeviceConfig) -> Params:
    say("Warm-starting a small model on demonstrations that are right a third of the time")
    model, tokenizer = config_of(files), Tokenizer(files)
    tasks = careless_demonstrations(arithmetic_tasks()[0])
    params, _ = fine_tune(
        random_params(model, seed),
        model,
        [from_demonstration(*demonstration(tokenizer, task)) for task in tasks],
        optimizer=OptimizerConfig(learning_rate=3e-3, microbatch_tokens=256),
        steps=WARM_START_STEPS,
        batch_size=16,
        seed=seed,
        dtype=compute_dtype(devices.dtype),
        mesh=make_mesh(devices.model_parallel),
    )
    return params
