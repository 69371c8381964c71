"""The default preset: SmolLM2 repairs one-line functions with one slip each, from `default.toml`."""

import ast
import hashlib
import json
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any

from swe17_jax.records import Case, Task
from swe17_jax.run.preset_type import Preset

HELD_OUT_FUNCTIONS = 60


def repair_tasks() -> tuple[list[Task], list[Task]]:
    """Returns (train, held_out). All variants of a function fall on one side, by the hash of its name."""
    table = tomllib.loads((resources.files("swe17_jax.presets") / "default.toml").read_text(encoding="utf-8"))
    by_hash = sorted(table, key=lambda name: hashlib.sha256(name.encode()).digest())
    held_out_names = set(by_hash[:HELD_OUT_FUNCTIONS])
    train: list[Task] = []
    held_out: list[Task] = []
    for name, entry in table.items():
        (held_out if name in held_out_names else train).extend(_variants(name, entry))
    return train, held_out


def _variants(name: str, entry: Mapping[str, Any]) -> list[Task]:
    def source(body: str) -> str:
        return f"def {name}({entry['args']}):\n    return {body}\n"

    correct = source(entry["body"])
    namespace: dict[str, Any] = {}
    exec(correct, namespace)  # the package's own data, never a model's output
    cases = []
    for args in ast.literal_eval(entry["calls"]):
        expect = namespace[name](*args)
        cases.append(Case(f"main:{name}", args, expect, literal=not _is_plain_json(expect)))
    return [
        Task(
            id=f"{name}-{i}",
            prompt=f"{name} should return {entry['returns']}.",
            files={"main.py": source(bug)},
            solution={"main.py": correct},
            cases=tuple(cases),
            family=name,
        )
        for i, bug in enumerate(entry["bugs"])
    ]


def _is_plain_json(value: Any) -> bool:
    """Whether `value` survives JSON, which has no sets or tuples and only strings as keys."""
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except TypeError:
        return False


PRESET = Preset(
    settings={},
    training_tasks=lambda sandbox: repair_tasks()[0],
    held_out_tasks=lambda sandbox: repair_tasks()[1],
)
