"""Applies a submission to a task's starting files, and adds the hidden tests."""

import re
from collections.abc import Mapping, Sequence

from swe17_jax.errors import InputError, require
from swe17_jax.grading import suites, syntax
from swe17_jax.grading.guard_settings import Scope
from swe17_jax.grading.protected_files import Nodes, ProtectedFiles
from swe17_jax.protocols import Sandbox
from swe17_jax.records import Kind, Node, Submission, Task, as_text
from swe17_jax.sandbox import check_files
from swe17_jax.sandbox.folder import folders_above
from swe17_jax.sandbox.workspace import apply_patch, as_node

_DEFINITION = re.compile(r"^(?:def |class |(?=\w+ =))(\w+)", re.MULTILINE)


class LinkToTests(InputError):
    """A submitted link leads to a hidden file."""


def compare(task: Task, sandbox: Sandbox, changes: Submission) -> tuple[dict[str, Node], Nodes]:
    """Returns what the changed paths hold at the start, and what the submission puts there.

    Raises `InputError` for a path or a file that cannot be applied.
    """
    check_files({path: "" for path, new in changes.items() if isinstance(new, str)})
    for path, new in changes.items():
        if isinstance(new, str):
            check_files({path: new})
        require(
            not {"", ".", ".."} & set(path.split("/")), f"path {path[:80]!r} is not a plain relative path"
        )
    before = dict(sandbox.nodes({*changes, *(folder for path in changes for folder in folders_above(path))}))
    nodes = {path: as_node(new, before.get(path)) for path, new in changes.items()}
    for path, node in nodes.items():
        for folder in folders_above(path) if node else ():
            above = nodes.get(folder, before.get(folder))
            require(not above or above.kind == Kind.FOLDER, f"{path!r} lies under a file or a symbolic link")
        old = before[path].data if path in before else b""
        most = (syntax.MAX_SOURCE_MB << 20) + len(old) + len(task.solution.get(path, ""))
        require(
            not (node and path.endswith(".py") and len(node.data) > most), f"{path!r} is too long to screen"
        )
    # A deleted folder's files are listed one by one, since some of them may be protected.
    emptied = {p for p, node in nodes.items() if _is_folder(before.get(p)) and not _is_folder(node)}
    if emptied:
        inside = [p for p in sandbox.walk(lambda *_: False) if not emptied.isdisjoint(folders_above(p))]
        before |= dict(sandbox.nodes(inside))
        nodes = dict.fromkeys(inside) | nodes
    nodes = {path: node for path, node in nodes.items() if node != before.get(path)}
    return {path: node for path, node in before.items() if path in nodes}, nodes


def _is_folder(node: Node | None) -> bool:
    return node is not None and node.kind == Kind.FOLDER


def apply(
    task: Task,
    sandbox: Sandbox,
    before: Mapping[str, Node],
    changes: Nodes,
    solution: Submission,
    expected: Sequence[str],
    trusted: bool,
) -> Scope:
    """Prepares the sandbox for the tests, and returns what the guard is to watch.

    Edits to protected files are left out, unless the submission is `trusted`: the task's own solution.
    """
    start = dict(sandbox.nodes(task.tests))
    unseen = {path for path, text in task.tests.items() if path not in start or start[path].text != text}
    if task.tests_patch:
        unseen.update(apply_patch(sandbox, task.tests_patch))
    sandbox.put(task.tests)
    protected = ProtectedFiles(task, sandbox, unseen | task.tests.keys(), solution, expected)
    tests = {} if task.cases else protected.tests  # read before the submission is applied
    if trusted:
        admitted = {path: new for path, new in changes.items() if path not in protected.hidden}
    else:
        admitted = protected.admit(before, changes)
    sandbox.put(admitted)
    if task.report_file:
        sandbox.put(dict.fromkeys(path for path in sandbox.files() if suites.is_report(task, path)))
    links = [
        path for path, new in admitted.items() if new and new.kind == Kind.LINK and new != solution.get(path)
    ]
    if links and unseen:
        _refuse_links(sandbox, links, unseen)
    answer = [path for path, new in admitted.items() if new and new.kind == Kind.FILE and path not in tests]
    own = [*as_text(before).items(), *as_text(solution).items()] if tests else []
    definitions = (_DEFINITION.findall(text or "") for path, text in own if path not in tests)
    return Scope(answer, tests, unseen, {name for names in definitions for name in names})


def _refuse_links(sandbox: Sandbox, links: Sequence[str], unseen: set[str]) -> None:
    """Raises for a link to a hidden file, which could pass off the expected output as the answer's.

    A link to a folder that holds hidden files is only removed.
    """
    script = 'while IFS= read -r -d "" path; do printf "%s\\0" "$(readlink -f -- "$path")"; done'
    paths = "".join(f"{path}\0" for path in [".", *links])
    root, *targets = sandbox.run(["bash", "-c", script], stdin=paths).stdout.split("\0")
    holders = {root, *(f"{root}/{folder}" for path in unseen for folder in folders_above(path))}
    for link, target in zip(links, targets, strict=False):
        if target.removeprefix(f"{root}/") in unseen:
            raise LinkToTests(f"{link} is a link to a hidden file")
        if target in holders:
            sandbox.put({link: None})
