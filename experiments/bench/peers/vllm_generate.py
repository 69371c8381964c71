"""Worker: one batch, or with the argument `agents` those episodes, sampled by vLLM's offline engine."""

import json
import os
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import agent_episodes
import protocol

os.environ.update(
    # One process: it computes on every core, where a separate worker leaves one to the scheduler. Nothing
    # polls between turns, and the peak memory that is reported covers the whole engine.
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    HF_HUB_OFFLINE="1",
)

import torch
import vllm

BLOCK = 32  # The smallest that the CPU backend takes. Only whole blocks are shared; its default is 128.


def cache_bytes(work: dict[str, Any], sequences: int, length: int) -> int:
    """Room for the whole batch at once. By default vLLM takes most of the device's memory."""
    config = json.loads((Path(work["model"]) / "config.json").read_text())
    width = config["num_key_value_heads"] * config["hidden_size"] // config["num_attention_heads"]
    token = 2 * config["num_hidden_layers"] * width * getattr(torch, work["dtype"]).itemsize
    return (sequences + 1) * -(-length // BLOCK) * BLOCK * token


def sampling(work: dict[str, Any], samples: int, tokens: int) -> vllm.SamplingParams:
    return vllm.SamplingParams(
        n=samples,
        max_tokens=tokens,
        temperature=work["temperature"],
        top_p=work["top_p"],  # No top_k: the CPU sampler sorts the whole vocabulary either way.
        ignore_eos=True,
        detokenize=False,
        output_kind=vllm.sampling_params.RequestOutputKind.FINAL_ONLY,
    )


def one_batch(llm: vllm.LLM, work: dict[str, Any], warm_up: bool) -> int:
    prompts = [{"prompt_token_ids": ids} for ids in work["prompts"]]
    requests = llm.generate(prompts, sampling(work, work["samples"], work["tokens"]), use_tqdm=False)
    return sum(len(output.token_ids) for request in requests for output in request.outputs)


def agents(llm: vllm.LLM, work: dict[str, Any], warm_up: bool) -> int:
    """Between two of the engine's steps, each episode whose tool has answered sends its next turn."""
    engine, episodes, sampled = llm.llm_engine, agent_episodes.episodes(warm_up), 0
    contexts = [list(episode.prompt) for episode in episodes]
    due = dict.fromkeys(range(len(episodes)), 0.0)
    while due or engine.has_unfinished_requests():
        for number in [number for number, at in due.items() if at <= time.perf_counter()]:
            del due[number]
            if turns := episodes[number].turns:
                prompt = {"prompt_token_ids": list(contexts[number])}
                engine.add_request(f"{number} {len(turns)}", prompt, sampling(work, 1, turns[0].reply))
        if not engine.has_unfinished_requests():
            time.sleep(0.001)
            continue
        for request in engine.step():
            number, reply = int(request.request_id.split()[0]), request.outputs[0].token_ids
            turn, sampled = episodes[number].turns.pop(0), sampled + len(reply)
            contexts[number] += [*reply, *turn.observation]
            due[number] = time.perf_counter() + turn.tool_s
    return sampled


def main() -> None:
    start = time.perf_counter()
    work, play = protocol.workload(), one_batch
    sequences = len(work["prompts"]) * work["samples"]
    length = len(work["prompts"][0]) + work["tokens"]
    if sys.argv[3:] == ["agents"]:
        play, sequences, length = agents, agent_episodes.SLOTS, agent_episodes.CONTEXT
    settings = {
        # On a CPU the eager path already runs fused kernels and oneDNN's packed matmuls.
        "enforce_eager": not torch.accelerator.is_available(),
        "enable_prefix_caching": True,
        "block_size": BLOCK,
        "max_model_len": length,
        "max_num_seqs": sequences,
        "max_num_batched_tokens": min(sequences * length, 4096),  # The batch is one prefill pass.
        "kv_cache_memory_bytes": cache_bytes(work, sequences, length),
    }
    engine = vllm.LLM(work["model"], dtype=work["dtype"], **settings)

    def generate(warm_up: bool = False) -> int:
        sampled = play(engine, work, warm_up)
        if not engine.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, so the next turn would skip the prefill")
        return sampled

    ready = time.perf_counter()
    generate(warm_up=True)
    protocol.report(
        setup_s=ready - start,
        warmup_s=time.perf_counter() - ready,
        versions={"vllm": vllm.__version__, "torch": version("torch")},
        settings=settings,
    )
    while protocol.next_turn():
        start = time.perf_counter()
        sampled = generate()
        protocol.report(seconds=time.perf_counter() - start, sampled_tokens=sampled)


if __name__ == "__main__":
    main()
