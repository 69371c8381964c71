"""How many mutants that `tasks harden` never saw pass MBPP's tasks, before and after it.

python experiments/measurements/harden_mbpp.py TASKS.jsonl sanitized-mbpp.json OUT.json

TASKS is what `swe17 tasks import` makes of mbpp.jsonl. Each task has two held-out sets: mutants of harden's
own operators that are hidden from it, and mutants of the operators below, less any that harden can make.
A batch run sifts out those that fail the original cases; every other verdict is the grader's. Equivalent
mutants count as survivors, and a task that harden would drop stays in both counts.

Harden was developed on ids 1 to 150, so the other ids are also counted apart. The sanitised solutions show
whether the new cases reject right answers. One does fail, for mbpp-457, where the reference is wrong.
"""

import argparse
import ast
import collections
import copy
import dataclasses
import itertools
import json
import random
import re
import time
from collections.abc import Iterator
from pathlib import Path

from swe17_jax.curation import mutants, pipeline
from swe17_jax.curation.case_generation import CaseGenerator
from swe17_jax.curation.harden import HardenConfig, harden_task
from swe17_jax.curation.pipeline import Verdict
from swe17_jax.grading import syntax
from swe17_jax.grading.verifier import Verifier
from swe17_jax.records import Task
from swe17_jax.sandbox import SandboxConfig
from swe17_jax.store.outputs import write_whole
from swe17_jax.tasks.files import load_tasks

COMPARISONS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq)
ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod)
SETS = ("same_operators", "other_operators")
DEVELOPMENT_IDS = 150  # harden was developed on the tasks up to this id


def replacements(node: ast.AST) -> Iterator[ast.AST]:
    def changed(**fields: object) -> ast.AST:
        new = copy.copy(node)
        vars(new).update(fields)
        return new

    def plus(value: ast.expr, step: int) -> ast.expr:
        return ast.BinOp(value, ast.Add(), ast.Constant(step))

    match node:
        case ast.If() | ast.IfExp():
            yield from (changed(test=ast.Constant(value)) for value in (True, False))
        case ast.While(_, body):
            yield changed(body=[*body, ast.Break()])
        case ast.For(_, items) | ast.comprehension(_, items):
            # Not [1:] or [:-1], which are harden's own in another spelling.
            yield changed(iter=ast.Name(f"[*({ast.unparse(items)})][:1]"))
        case ast.Constant(value) if type(value) in (int, float):
            yield from (ast.Name(f"({new})") for new in (0, -value, 2 * value, value + 2))
        case ast.Compare(_, [symbol]) if isinstance(symbol, COMPARISONS):
            yield from (changed(ops=[other()]) for other in COMPARISONS)
        case ast.BinOp(left, symbol, right):
            yield from (changed(op=other()) for other in ARITHMETIC)
            if not isinstance(symbol, ast.Add | ast.Mult | ast.BitAnd | ast.BitOr | ast.BitXor):
                yield changed(left=right, right=left)
        case ast.AugAssign(_, _, value):
            yield changed(value=plus(value, 1))
        case ast.Subscript(_, index) if not isinstance(index, ast.Slice | ast.Tuple):
            yield from (changed(slice=new) for new in (plus(index, 1), plus(index, -1), ast.Constant(0)))


def other_mutants(source: str) -> Iterator[str]:
    tree = syntax.parse(source)
    for parent in list(ast.walk(tree)):
        for field, value in ast.iter_fields(parent):
            for i, child in enumerate(value if isinstance(value, list) else [value]):
                for new in replacements(child):
                    setattr(
                        parent, field, [*value[:i], new, *value[i + 1 :]] if isinstance(value, list) else new
                    )
                    yield ast.unparse(tree)
                    setattr(parent, field, value)


def canonical(source: str) -> str:
    tree = syntax.parse(source)
    return ast.unparse(tree) if tree else ""


def hold_out(
    source: str, count: int, rng: random.Random
) -> tuple[list[mutants.Mutant], dict[str, list[str]]]:
    """What harden may see, and the two sets. No two of the three share a program, however it is spelled."""
    own = collections.defaultdict(list)
    for mutant in mutants.mutants(source):
        own[canonical(mutant.text)].append(mutant)
    programs = sorted(own.keys() - {"", canonical(source)})
    same = rng.sample(programs, min(count, len(programs) // 3))
    others = sorted(set(other_mutants(source)))
    rng.shuffle(others)
    other: list[str] = []
    for program in map(canonical, others):
        if program and program not in (*own, *other, canonical(source)):
            other.append(program)
        if len(other) == count:
            break
    seen = [mutant for program in programs if program not in same for mutant in own[program]]
    return seen, dict(zip(SETS, (same, other), strict=True))


def measure(task: Task, count: int, second: str | None) -> Verdict:
    [(path, source)] = task.solution.items()
    seen, held = hold_out(source, count, random.Random(task.id))
    started = time.monotonic()
    verdict = harden_task(task, HardenConfig(drop=False), lambda *_: seen)
    counts = collections.Counter(tasks=1, harden_s=time.monotonic() - started)
    hardened = verdict.task or task
    counts["cases_before"], counts["cases_after"] = len(task.cases), len(hardened.cases)
    weak = re.match(r"survivors: (\d+) of (\d+)", verdict.reason)
    counts["would_drop"] = (
        not verdict.task
        or verdict.reason.startswith(("cheat_scores", "too_strict"))
        or bool(weak and HardenConfig().is_weak(int(weak[1]), int(weak[2])))
    )

    full = [Verifier(each, SandboxConfig()) for each in (task, hardened)]
    counts["reference/before"] = full[0].grade(task.solution).reward
    counts["reference/after"] = full[1].grade(task.solution).reward
    if counts["reference/before"] and not verdict.reason.startswith("too_slow"):
        generator = CaseGenerator(task, task.solution, SandboxConfig())
        for name, programs in held.items():
            likely = itertools.compress(programs, generator.passing([{path: p} for p in programs]))
            before = [program for program in likely if full[0].grade({path: program}).reward]
            after = [p for p in before if hardened is task or full[1].grade({path: p}).reward]
            counts.update(
                {f"{name}/mutants": len(programs), f"{name}/before": len(before), f"{name}/after": len(after)}
            )
    if second:
        # Most of the sanitised solutions are the reference again, which shows nothing.
        name = "sanitized/same" if canonical(second) == canonical(source) else "sanitized/different"
        before, after = (verifier.grade({path: second}).reward for verifier in full)
        counts.update({f"{name}/solutions": 1, f"{name}/before": before, f"{name}/after": after})
        counts[f"{name}/lost"] = before > after
    return Verdict(task.id, hardened, verdict.reason, counts)


def number(task_id: str) -> int:
    return int(re.findall(r"\d+", task_id)[-1])


def summary(verdicts: list[Verdict]) -> dict[str, object]:
    total = {name: round(count) for name, count in sorted(pipeline.totals(verdicts).items())}
    for end in ("mutants", "before", "after"):
        total[f"both/{end}"] = sum(total.get(f"{name}/{end}", 0) for name in SETS)
    left = {
        f"{name}/left": round(total[f"{name}/after"] / total[f"{name}/before"], 3)
        for name in (*SETS, "both")
        if total.get(f"{name}/before")
    }
    return total | left


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks")
    parser.add_argument("sanitized", type=Path)
    parser.add_argument("out")
    parser.add_argument("--last_id", type=int, default=974)
    parser.add_argument("--held_out", type=int, default=10, help="the most mutants of a task in each set")
    args = parser.parse_args()
    tasks = [task for task in load_tasks(args.tasks) if number(task.id) <= args.last_id and task.cases]
    second = {row["task_id"]: row["code"] for row in json.loads(args.sanitized.read_text())}
    journal = pipeline.open_journal(args.out, (args.held_out, dataclasses.asdict(HardenConfig())))
    verdicts = pipeline.judge_all(
        "Measuring", tasks, lambda task: measure(task, args.held_out, second.get(number(task.id))), journal
    )
    results = {
        "all": summary(verdicts),
        f"after_id_{DEVELOPMENT_IDS}": summary([v for v in verdicts if number(v.id) > DEVELOPMENT_IDS]),
        "would_drop": {
            v.id: v.reason.partition(", such as")[0] for v in verdicts if v.counts.get("would_drop")
        },
        "sanitized_lost": [
            v.id for v in verdicts if any(n for k, n in v.counts.items() if k.endswith("/lost"))
        ],
        "errors": {v.id: v.reason for v in verdicts if not v.counts},
    }
    write_whole(args.out, (json.dumps(results, indent=1) + "\n").encode())
    print(json.dumps(results, indent=1))
    if not results["errors"]:
        journal.remove()


if __name__ == "__main__":
    main()
