import ast
import difflib
import random

import pytest

from swe17_jax.curation.mutants import draw, mutants

SOURCE = '''"""A module of 3 things."""
LIMIT = 10   # généreux


class Shelf:
    def pick(self, items: list[int], n: "int" = 2) -> list[int]:
        """At most n < 3."""
        if ( 'é' in items and   # a < b
                (n)<=LIMIT ):
            raise ValueError("n is 1 too large")
        items.sort()
        return items[:n]


def mean(a, b):
    return max(a, b) / 2
'''


def texts(source, before=""):
    return [mutant.text for mutant in draw(mutants(source, before), random.Random(0))]


@pytest.mark.parametrize(
    "source", [SOURCE, SOURCE.replace("\n", "\r\n"), "\ufeff" + SOURCE.partition("\n")[2]]
)
def test_a_mutant_changes_one_line_and_no_comment_docstring_or_message(source):
    found = texts(source)
    assert len(set(found)) == len(found) > 25
    for text in found:
        assert ast.dump(ast.parse(text.encode())) != ast.dump(ast.parse(source.encode()))
        changes = [line[0] for line in difflib.ndiff(source.splitlines(True), text.splitlines(True))]
        assert changes.count("-") == 1 and changes.count("+") <= 1
        for kept in (
            "   # généreux",
            "   # a < b",
            "At most n < 3.",
            "n is 1 too large",
            'list[int], n: "int"',
        ):
            assert kept in text
    for old, new in [
        ("LIMIT = 10", "LIMIT = 11"),
        ("(n)<=LIMIT", "(n)<LIMIT"),
        ("'é' in items and", "'é' in items or"),
        ("'é' in", "'é' not in"),
        ("[:n]", "[:n - 1]"),
        ("max(a, b)", "min(a, b)"),
        ("max(a, b)", "max(b, a)"),
        ("max(a, b)", "max(a, a)"),
        (") / 2", ") // 2"),
    ]:
        assert source.replace(old, new) in found
    assert any("sort" not in text and text.count("\n") == source.count("\n") - 1 for text in found)


def test_only_what_differs_from_the_start_is_mutated():
    found = mutants(SOURCE, SOURCE.replace("/ 2", "/ 3").replace("# a < b", ""))
    assert {(mutant.function, mutant.line) for mutant in found} == {("mean", 16)}


def test_functions_take_turns_in_an_order_that_the_seed_fixes():
    first, again, other = (list(draw(mutants(SOURCE), random.Random(seed))) for seed in (1, 1, 2))
    assert first == again != other
    assert {mutant.function for mutant in first[:3]} == {"", "Shelf.pick", "mean"}


def test_source_that_does_not_parse_has_no_mutants():
    assert mutants("def f(:\n    return 1 + 2") == []
