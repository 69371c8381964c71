from swe17_jax.curation.rewrites import rewrites
from swe17_jax.records import Case, Task

SOURCE = '''
count = 0

def scale(items, /, factor=2, *more, offset=1, **named):
    """Scales."""
    global count
    count = 5
    import math as m
    total = [len for len in items]
    size = len(items)
    def inner(value):
        nonlocal size
        size += 1
        return value * factor + offset + extra
    extra = m.floor(1.5)
    return list(map(inner, total)), size, more, named, f"{extra=}"

def names():
    first = 1
    return sorted(locals())

def depth(n):
    return n and 1 + depth(n - 1)
'''


def behaviour(source):
    space = {}
    exec(source, space)
    scaled = space["scale"]([1, 2], 3, 4, offset=5, other=6)
    return scaled, space["count"], space["scale"].__doc__, space["names"](), space["depth"](600)


def test_rewrites_change_the_code_and_not_what_it_does():
    task = Task("t", "p", {"m.py": ""}, {"m.py": SOURCE}, (Case("m:depth", (1,), 1),))
    found = dict(rewrites(task, task.files, task.solution))
    assert "my_total = [len for len in items]" in found["renamed_locals"]["m.py"]
    assert "def _do_scale(items, factor, more, offset, named)" in found["extracted_helper"]["m.py"]
    assert found["moved_module"] == {"m.py": "from m_core import depth\n", "m_core.py": SOURCE}
    for name in ("reformatted", "renamed_locals", "extracted_helper"):
        assert found[name]["m.py"] != SOURCE
        assert behaviour(found[name]["m.py"]) == behaviour(SOURCE)
