import ast
import inspect
import textwrap

import pytest

from swe17_jax.agent.functions import functions, replace, show
from swe17_jax.errors import InputError

SOURCE = '''import x
\f
class A:
    @property
    def f(self,
          b):
        """One.

        Two."""
        # why
        return b - 1

    def g(self): return 1

def only_words():
    """Nothing else."""
'''


def test_a_function_is_shown_without_decorators_docstring_or_indentation():
    assert list(functions(SOURCE)) == ["A.f", "A.g", "only_words"]
    assert show(SOURCE, "A.f") == "def f(self,\n      b):\n    # why\n    return b - 1"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_rewrite_changes_nothing_but_what_was_rewritten(newline):
    source = SOURCE.replace("\n", newline)
    assert replace(source, "A.f", show(source, "A.f").replace("-", "+")) == source.replace("-", "+")


@pytest.mark.parametrize("text", ["def f(): return 2", "  def f():\n   return 2", 'def f():\n\t"""New."""'])
def test_any_layout_gives_valid_python(text):
    rewritten = ast.parse(replace(SOURCE, "A.f", text)).body[1].body[0]
    assert ast.dump(rewritten.body[-1]) == ast.dump(ast.parse(textwrap.dedent(text)).body[0].body[-1])
    assert len(rewritten.decorator_list) == 1


@pytest.mark.parametrize(
    "text", ["def f(:", "", "def other(): pass", "def f(): pass\nx = 1", "@property\ndef f(): pass"]
)
def test_anything_but_that_one_function_is_refused(text):
    with pytest.raises(InputError):
        replace(SOURCE, "A.f", text)


@pytest.mark.parametrize("module", [textwrap, inspect])
def test_writing_back_what_was_shown_leaves_real_code_as_it_was(module):
    source = inspect.getsource(module)
    expected, names = ast.dump(ast.parse(source)), list(functions(source))[:25]
    assert len(names) > 10
    for name in names:
        assert ast.dump(ast.parse(replace(source, name, show(source, name)))) == expected


def test_the_lines_of_a_string_keep_their_indentation():
    source = 'class A:\n    def f(self):\n        return """x\ny\n      z""" - 1\n'
    assert show(source, "A.f") == 'def f(self):\n    return """x\ny\n      z""" - 1'
    assert replace(source, "A.f", show(source, "A.f").replace("-", "+")) == source.replace("-", "+")
