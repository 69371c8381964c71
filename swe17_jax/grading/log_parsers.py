"""Reads each test's result from what a test runner writes. Ids are spelled as SWE-bench's rows spell them.

The text is untrusted, so every pattern here must take time linear in it.
"""

import collections
import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from xml.parsers import expat

Results = Iterator[tuple[str, bool | None]]

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_STATUS = "(PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)"
_PYTEST_PASSES = ("PASSED", "XFAIL", "XPASS")  # SWE-bench lists expected failures among the tests to pass
_STATUS_FIRST = re.compile(rf"(?:\[gw\d+\] (?:\[[ \d%/]*\] )?)?{_STATUS} (.+)")
_STATUS_LAST = re.compile(rf" {_STATUS}(?= |$)")
_STATUS_AT_END = re.compile(rf"{_STATUS}(?: ++\[[ \d%/]*\])?$")
_UNITTEST_ID = r"\w+ \([\w.]+\)"
_SUBTEST = re.compile(r"\bSUB(?:FAIL|SKIP)")
_SHIFTING = re.compile(r"\[.*| \(line \d+\)")


def unmet(
    expected: Sequence[str], results: Mapping[str, bool], known: Collection[str] | None = None
) -> list[str]:
    """The expected tests that did not explicitly pass.

    Some of SWE-bench's ids are cut at a space. Such an id stands for all the tests that begin with it.

    A right answer can change an id, through a test's parameters or its line number. So if `known` gives the
    ids of the solution's run, new ids of the same test stand in for as many missing ones.
    """
    cut = _merge((test.partition(" ")[0], passed) for test, passed in results.items())
    failed = [
        test
        for test in expected
        if not results.get(test, test.count("[") > test.count("]") and cut.get(test))
    ]
    if known is None:
        return failed
    missing = collections.Counter(stem(test) for test in failed if test not in results)
    new = collections.defaultdict(list)
    for test in results.keys() - known - set(expected):
        new[stem(test)].append(results[test])
    shifted = {name for name, count in missing.items() if len(new[name]) >= count and all(new[name])}
    return [test for test in failed if test in results or stem(test) not in shifted]


def stem(test: str) -> str:
    """A test's id without its parameters or line number, which an answer may change."""
    return _SHIFTING.sub("", test, count=1)


def _merge(results: Iterable[tuple[str, bool | None]]) -> dict[str, bool]:
    """Combines the results of each id, where any failure wins. None is a skip, which a pass overrides."""
    merged: dict[str, bool | None] = {}
    for test, passed in results:
        if merged.get(test) is None or passed is False:
            merged[test] = passed
    return {test: bool(passed) for test, passed in merged.items()}


def _parse(reader: Callable[[str], Results], text: str) -> dict[str, bool]:
    return _merge(reader(_COLOUR.sub("", text).lstrip("\ufeff")))


def _lines(text: str) -> Iterator[str]:
    return map(str.strip, text.replace("\r", "\n").split("\n"))


def _each_line(pattern: str) -> Callable[[str], Results]:
    """Makes a parser for a runner that prints a line per test. The group `ok` must match only a pass."""
    return lambda text: (
        (found["id"], bool(found["ok"]))
        for found in map(re.compile(pattern).fullmatch, _lines(text))
        if found
    )


def _junit(text: str) -> Results:
    results: list[tuple[str, bool]] = []
    running: list[str] = []

    def start(tag: str, attributes: dict[str, str]) -> None:
        if tag == "testcase":
            running.append(".".join(filter(None, map(attributes.get, ("classname", "name")))))
            results.append((running[-1], attributes.get("status") not in ("notrun", "disabled", "skipped")))
        elif running and tag in ("failure", "error", "skipped"):
            results.append((running[-1], False))

    parser = expat.ParserCreate()
    parser.StartElementHandler = start
    parser.EndElementHandler = lambda tag: tag == "testcase" and running.pop()
    # Entities are declared only in a document type. A report that is cut may have lost a failure.
    with contextlib.suppress(expat.ExpatError, ValueError):
        if "<!ENTITY" not in text and "<!ATTLIST" not in text:
            parser.Parse(text.strip(), True)
            yield from results


def _pytest(text: str) -> Results:
    waiting = ""  # a test whose own output has come between its id and its status
    for line in _lines(text):
        if _SUBTEST.search(line):  # pytest goes on to say that the whole test has passed
            named = re.search(r"(?<!\S)[^\s:]++::.*", line)
            yield (_before(named[0], re.compile(" - | SUB"))[0] if named else waiting), False
        elif found := _STATUS_FIRST.fullmatch(line):
            test = found[2] if found[1] == "PASSED" else _before(found[2], re.compile(" - "))[0]
            # A captured log has lines that start with ERROR too.
            if not test.startswith((" ", "[")) and ("::" in test or test.endswith(".py")):
                yield test, found[1] in _PYTEST_PASSES
        elif "::" in line.partition(" ")[0]:
            test, found = _before(line, _STATUS_LAST)
            waiting = "" if found else _before(line, re.compile(" "))[0]
            if found:
                yield _before(test, re.compile(" <- "))[0], found[1] in _PYTEST_PASSES
        if waiting and (found := _STATUS_AT_END.search(line)):
            yield waiting, found[1] in _PYTEST_PASSES
            waiting = ""


def _before(line: str, end: re.Pattern[str]) -> tuple[str, re.Match[str] | None]:
    """Splits at the first `end` that is outside the id's parameters, which may hold anything."""
    opened, closed = line.find("["), line.rfind("] <- ")
    for found in end.finditer(line):
        if not 0 <= opened < found.start() or line[found.start() - 1] == "]" or 0 <= closed < found.start():
            return line[: found.start()], found
    return line, None


def _unittest(text: str) -> Results:
    """A test with a docstring is reported twice: by its name, and by the docstring's first line.

    What a test prints can come before or after its status, on the same line. So a test has passed if a line
    of its own ends in a pass, and neither such a line nor the list at the end says otherwise.
    """
    names: dict[str, list[str]] = {}
    running: list[str] = []
    described = True
    # Before Python 3.11, a test whose subtest fails gets no status, and the next starts on its line.
    lines = list(filter(None, _lines(re.sub(rf" \.\.\. (?={_UNITTEST_ID})", " ...\n", text))))
    for line, following in itertools.pairwise([*lines, ""]):
        has_dots = " ... " in f"{line} " or (
            " ... " in f"{following} " and not re.match(_UNITTEST_ID, following)
        )
        status, opens = line, False
        if not described:
            docstring, _, status = f"{line} ".rpartition(" ... ")
            running += [docstring] * bool(docstring)
            described = opens = True
        elif found := re.match(rf"(?:FAIL|ERROR|UNEXPECTED SUCCESS): ({_UNITTEST_ID})", line):
            running = []
            yield from ((name, False) for name in names.get(found[1], [found[1]]))
        elif has_dots and (found := re.match(rf"({_UNITTEST_ID})(?: |$)", line)):
            running = names[found[1]] = [found[1]]
            _, dots, status = f"{line} ".partition(" ... ")
            described = opens = bool(dots)
        status = status.strip()
        if opens:
            yield from ((name, None) for name in running)
        if status.endswith("unexpected success") or (opens and status in ("FAIL", "ERROR")):
            yield from ((name, False) for name in running)
        elif status.endswith(("ok", "expected failure")):
            yield from ((name, True) for name in running)


def _tap(text: str) -> Results:
    count = 0
    for line in _lines(text):
        # What a test prints without a newline comes before the next result.
        if not line.startswith("#") and (glued := re.search(rf"(?:not )?ok {count + 1}(?: |$)", line)):
            line = line[glued.start() :]
        if found := re.fullmatch(r"(not )?ok(?= )(?: (\d+))?(?: -)?( .*)?", line):
            count += 1
            name, *directive = re.split(r" # ?(?=skip|todo|time=)", found[3] or "", maxsplit=1, flags=re.I)
            waived = directive and not directive[0].startswith("time=")
            yield re.sub(r"\\([#\\])", r"\1", name.strip()) or found[2] or "", not (found[1] or waived)


def _cargo(text: str) -> Results:
    """With --nocapture, a test's output comes between its name and its status. Failures are listed again."""
    running, listing = "", False
    for line in _lines(text):
        if found := re.match(r"test (.+?) \.\.\.(?= |$)", line):
            running, line = found[1], line[found.end() :].lstrip()
        if running and line.endswith("ok"):
            yield running, True
            running = ""
        elif running and (line.endswith("FAILED") or (found and line.startswith("ignored"))):
            yield running, False
            running = ""
        elif listing and line and not line.startswith(("----", "test result:")):
            yield line, False
            continue
        listing = line == "failures:"


def _jest(text: str) -> Results:
    """Jest's ids are bare titles, which several tests may share."""
    for line in _lines(text):
        if found := re.fullmatch(r"(✓|✕|○(?: skipped)?|✎ todo) (.+?)(?: \([\d.]+ ?m?s\))?", line):
            yield found[2], {"✓": True, "✕": False}.get(found[1])


def _vitest(text: str) -> Results:
    """SWE-bench takes a number at the end of a title for a duration, so such a test has both ids."""
    for line in _lines(text):
        if found := re.fullmatch(r"([✓×↓]) (.+?)(?: [\d.]+ ?m?s| \[skipped\])?", line):
            for test in dict.fromkeys([found[2], re.sub(r" \d++ ?m?$", "", found[2])]):
                yield test, found[1] == "✓"


def _gradle(text: str) -> Results:
    waiting = ""  # a test whose status has been pushed to a later line
    for line in _lines(text):
        if found := re.fullmatch(r"([^\s>]+ > .+) (PASSED|FAILED|SKIPPED)", line):
            waiting = ""
            yield found[1], found[2] == "PASSED"
        elif re.fullmatch(r"[^\s>]+ > \S+", line):
            waiting = line
        elif waiting and line in ("PASSED", "FAILED", "SKIPPED"):
            yield waiting, line == "PASSED"
            waiting = ""


def _phpunit(text: str) -> Results:
    suite = ""
    for line in text.replace("\r", "").split("\n"):
        if line[:1].isalnum() and line.endswith(")") and " (" in line:
            suite = line.rpartition(" (")[0]
        elif (line := line.strip()).startswith(("✔", "✘", "↩")):
            yield f"{suite} > {line[1:].strip()}", line[0] == "✔"


_READERS = {
    "junit": _junit,
    "pytest": _pytest,
    "unittest": _unittest,
    "sympy": _each_line(r"(?P<id>test_\w+) (?:(?P<ok>ok)|[EFfX]|(?:.* )?[swTK])(?: ++\[(?:OK|FAIL)\])?"),
    "go": _each_line(r".*?--- (?:(?P<ok>PASS)|FAIL|SKIP): (?P<id>\S+) \([\d.]+ ?s\w*\)"),
    "cargo": _cargo,
    "tap": _tap,
    "jest": _jest,
    "vitest": _vitest,
    "googletest": _each_line(
        r"(?>.*?\[ {1,9}(?:(?P<ok>OK)|FAILED|SKIPPED) {1,9}\] )(?P<id>[^ ,]++).* \(\d+ ms\)"
    ),
    "gradle": _gradle,
    "phpunit": _phpunit,
}

# Each parser takes untrusted text, and returns whether each test id passed. No parser raises.
FORMATS: dict[str, Callable[[str], dict[str, bool]]] = {
    name: functools.partial(_parse, reader) for name, reader in _READERS.items()
}
