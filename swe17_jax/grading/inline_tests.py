"""Puts back the tests that share a file with the code: doctests, Rust's tests and a Makefile's rules."""

import ast
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator

from swe17_jax.grading import syntax


@dataclasses.dataclass(frozen=True)
class Part:
    """A stretch of a file that holds a test, or is the place for one."""

    start: int
    end: int
    is_test: bool = True
    ending: str = ""  # to add after a test that is put in an empty place


Parts = dict[str, Part]
Finder = Callable[[str], Parts]


def restore(
    find: Finder,
    submitted: str,
    start: str,
    solved: str,
    takes_new: bool = True,
    may_stay: Callable[[str, str], bool] = str.__eq__,
) -> str:
    """The submitted text of a file, with the task's own tests put back in it.

    The tests come from the solution's version. But if the solution changes nothing except tests, or
    `takes_new` is false, the tests that it changes are the agent's to write, and stay as submitted. A
    submitted test also stays if `may_stay(the task's, the submitted)` holds.
    """
    old, new = (_tests(find, text) for text in (start, solved))
    if not takes_new or _without(find, start) == _without(find, solved):
        new = {name: text for name, text in new.items() if old.get(name) == text}
    places = find(submitted)
    missing = [text for name, text in new.items() if name not in places and not name.startswith("doc ")]
    homeless = {name: text for name, text in new.items() if name not in places and name.startswith("doc ")}
    if homeless and find is in_python:  # doctest also runs what a module lists here
        entries = ", ".join(f"{name!r}: ({text})" for name, text in homeless.items())
        missing.append(f"__test__ = {{{entries}}}")
    for name in sorted(new.keys() & places.keys(), key=lambda name: -places[name].start):
        place = places[name]
        if not may_stay(new[name], submitted[place.start : place.end]):
            submitted = submitted[: place.start] + new[name] + place.ending + submitted[place.end :]
    return _append(submitted, missing) if missing else submitted


def _append(text: str, parts: list[str]) -> str:
    """Adds the parts at the end of a file, but before its `__main__` block, which may run them."""
    code, script, rest = text.partition("\nif __name__ ==")
    return "\n".join([code, *parts, ""]) + script + rest


def _tests(find: Finder, text: str) -> dict[str, str]:
    return {name: text[part.start : part.end] for name, part in find(text).items() if part.is_test}


def _without(find: Finder, text: str) -> str:
    for test in _tests(find, text).values():
        text = text.replace(test, "", 1)
    return syntax.squeeze(text)


def in_python(source: str) -> Parts:
    """Finds docstrings with examples, test functions and classes, and a `__main__` block that runs tests."""
    if not (tree := syntax.parse(source)):
        return {}
    lines = re.findall(r"[^\r\n]*(?:\r\n?|\n|$)", source)
    starts = [0, *itertools.accumulate(map(len, lines))]

    def offset(line: int, column: int) -> int:  # columns count the bytes of UTF-8
        before = lines[line - 1].encode(errors="replace")[:column]
        return starts[line - 1] + len(before.decode(errors="ignore"))

    def span(node: ast.stmt) -> tuple[int, int]:
        first = min([node.lineno, *(each.lineno for each in getattr(node, "decorator_list", ()))])
        return offset(first, node.col_offset), offset(node.end_lineno or first, node.end_col_offset or 0)

    def parts(holder: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef, name: str) -> Parts:
        if not holder.body:
            return {}
        first = holder.body[0]
        start, end = span(first)
        if (docstring := ast.get_docstring(holder)) is not None:
            found = {f"doc {name}": Part(start, end, ">>>" in docstring)}
        else:
            indent = lines[first.lineno - 1][: first.col_offset]
            found = {f"doc {name}": Part(start, start, False, "; " if indent.strip() else f"\n{indent}")}
        for node in holder.body if isinstance(holder, ast.Module | ast.ClassDef) else ():
            if holder is tree and (test := _test_name(node)):
                found[test] = Part(*span(node))
            elif isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                found |= parts(node, f"{name}.{node.name}")
        return found

    return parts(tree, "")


def _test_name(node: ast.stmt) -> str:
    match node:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) if name.startswith("test"):
            is_code = any(isinstance(each, ast.Return) and each.value for each in ast.walk(node))
            return "" if is_code else name
        case ast.ClassDef(name, bases):
            if name.startswith("Test") or any("TestCase" in ast.unparse(base) for base in bases):
                return name
        case ast.If(ast.Compare(ast.Name("__name__"))):
            if re.search(r"\b(assert|doctest|unittest|pytest|test_\w+)\b", ast.unparse(node)):
                return "__main__"
    return ""


# Comments, strings and characters, whose braces do not count.
_RUST_TEXT = re.compile(
    r"""//[^\n]*|/\*.*?(?:\*/|\Z)|\br(#{0,9})".*?(?:"\1|\Z)|"(?:\\.|[^"\\])*+"?|'\\?.'""", re.S
)
_RUST_TEST = re.compile(r"#\[(?:cfg\((?:all\()?test\b|(?:\w+::)?test\b|rstest\b)")
_RUST_ITEM = re.compile(r"\b(?:fn|mod|struct|enum|trait|impl|use|const|static|type)\s+([\w:]+)")


def in_rust(source: str) -> Parts:
    """Finds the items under #[cfg(test)] or #[test], and documentation with examples."""
    code = _RUST_TEXT.sub(lambda text: re.sub(r"[^\n]", " ", text[0]), source)
    found: Parts = {}
    end = 0
    for mark in _RUST_TEST.finditer(code):
        if mark.start() >= end and (item := _RUST_ITEM.search(code, mark.end())):
            start, end = _first_attribute(code, mark.start()), _item_end(code, item.end())
            found[" ".join(item[0].split())] = Part(start, end)
    tests = list(found.values())
    for name, part in _rust_documentation(source):
        if not any(test.start <= part.end <= test.end for test in tests):
            keys = (f"doc {name} {n}" for n in itertools.count())
            found[next(key for key in keys if key not in found)] = part
    return found


def _first_attribute(code: str, start: int) -> int:
    """Moves `start` back over the attributes before #[test], such as #[ignore] or #[should_panic]."""
    while (before := code[max(start - 500, 0) : start]).rstrip().endswith("]") and "#[" in before:
        start -= len(before) - before.rindex("#[")
    return start


def _item_end(code: str, start: int) -> int:
    depth = 0
    for found in re.compile("[{};]").finditer(code, start):
        depth += {"{": 1, "}": -1, ";": 0}[found[0]]
        if depth <= 0:
            return found.end()
    return len(code)


def _rust_documentation(source: str) -> Iterator[tuple[str, Part]]:
    start = position = 0
    for line in source.splitlines(keepends=True):
        if not line.lstrip().startswith(("///", "#[")):
            if not line.lstrip().startswith("//") and (item := _RUST_ITEM.search(line)):
                yield item[0], Part(start, position, "```" in source[start:position])
            start = position + len(line)
        position += len(line)


def in_makefile(source: str) -> Parts:
    """Finds the rules that run the tests."""
    rules = re.finditer(r"^((?:test|check)[\w-]*) *:(?!=).*(?:\n\t.*)*", source, re.MULTILINE)
    return {rule[1]: Part(*rule.span()) for rule in rules}
