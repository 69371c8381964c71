import json
from typing import Any

from swe17_jax.cli.flags import parse
from swe17_jax.run.evaluation import EvalConfig, evaluate_model
from swe17_jax.run.stored import stored_config
from swe17_jax.run.stores import open_store
from swe17_jax.store.results import read_run


def _defaults(given: dict[str, Any]) -> EvalConfig:
    """With --run_dir alone, the result is the run's own evaluation of that version."""
    if not given.get("run_dir"):
        return EvalConfig()
    run = stored_config(read_run(open_store(given["run_dir"])), given["run_dir"])
    return EvalConfig(samples=run.rollout.eval_samples, seed=run.seed, sampling=run.sampling, agent=run.agent)


def main(title: str, argv: list[str]) -> None:
    config = parse(title, argv, EvalConfig(), _defaults)
    result = evaluate_model(config)
    if config.json:
        print(json.dumps(result))
        return
    print("{tasks} tasks, {samples} samples of each, replies of up to {max_tokens} tokens".format(**result))
    for name in (name for name in result if f"{name}/low" in result):
        mean, low, high = (result[name + end] for end in ("", "/low", "/high"))
        print(f"{name}: {mean:.1%} (95% interval {low:.1%} to {high:.1%})")
    print("unparseable replies: {unparseable_frac:.1%}; sandbox errors: {errors}".format(**result))
