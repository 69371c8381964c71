import json
from typing import Any

from swe17_jax.cli.flags import parse
from swe17_jax.options import override
from swe17_jax.run.evaluation import EvalConfig, evaluate_model, with_run_defaults


def _defaults(given: dict[str, Any]) -> EvalConfig:
    """With --run_dir alone, the result is the run's own evaluation of that version."""
    return override(
        with_run_defaults(EvalConfig(), given), {"samples": 1} if given.get("predictions") else {}
    )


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
    faults = "unparseable replies: {unparseable_frac:.1%}; cheats: {cheat_frac:.1%}; sandbox errors: {errors}"
    print(faults.format(**result))
