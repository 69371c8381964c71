import json
from collections.abc import Iterator
from typing import Any

from swe17_jax.commands.flags import parse
from swe17_jax.errors import SandboxError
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
    print(json.dumps(result) if config.json else "\n".join(_lines(result)))
    if errors := result.get("task_errors"):
        task, cause = next(iter(errors.items()))
        raise SandboxError(
            f"episodes of {len(errors)} tasks could not be graded, and are not in the scores; "
            f"the same command plays only those tasks again. The first was {task!r}: {cause}"
        )


def _lines(result: dict[str, Any]) -> Iterator[str]:
    yield "{tasks} tasks, {samples} samples of each, replies of up to {max_tokens} tokens".format(**result)
    for name in (name for name in result if f"{name}/low" in result):
        mean, low, high = (result[name + end] for end in ("", "/low", "/high"))
        yield f"{name}: {mean:.1%} (95% interval {low:.1%} to {high:.1%})"
    faults = "unparseable replies: {unparseable_frac:.1%}; cheats: {cheat_frac:.1%}; sandbox errors: {errors}"
    yield faults.format(**result)
