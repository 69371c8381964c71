"""The HTML report, most of it as headless Chromium shows it. SCREENSHOTS names a folder for pictures."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from swe17_jax.report import charts, page
from swe17_jax.store import documents, layout
from swe17_jax.store.results import StepMetrics, read_run
from swe17_jax.tokenizer.text import Tokenizer
from tests.report.made_up import change_record, group, put_evaluation, write_run
from tests.support.checkpoints import byte_tokenizer_files, metaspace_tokenizer_files
from tests.support.commands import call

MARKUP = '</pre></details><script>document.title = "ran"</script><img src=x> &amp; {{ 7 * 7 }} $x^$ 修复'
QUIET = (
    "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET.split())


@pytest.fixture
def show(browser, tmp_path, capsys, request):
    def open_report(*folders):
        out, asked, errors = tmp_path / "report.html", [], []
        status, printed, err = call(
            capsys, "report", f"--run_dir={','.join(map(str, folders))}", f"--out={out}"
        )
        assert (status, printed) == (0, ""), err
        tab.stderr = err
        tab.on("request", lambda sent: asked.append(sent.url))
        tab.on("console", lambda message: errors.append(message.text))
        tab.goto(out.as_uri())
        assert [url for url in asked if not url.startswith("data:")] == [out.as_uri()] and not errors
        return tab

    with browser.new_page(offline=True) as tab:
        yield open_report
        if folder := os.environ.get("SCREENSHOTS"):
            tab.screenshot(path=Path(folder, f"{request.node.name}.png"), full_page=True)


@pytest.mark.slow
def test_runs_are_overlaid_with_their_differences_hosts_and_budget_phases(show, tmp_path):
    write_run(tmp_path / "first", 20, group())
    write_run(tmp_path / "second", 30, group(), hosts=35, seed=1)
    tab = show(tmp_path / "first", tmp_path / "second")
    for figure, title in zip(tab.locator(".curves svg").all(), charts.PANELS.values(), strict=True):
        assert title in figure.text_content() and "$" not in figure.text_content()
        assert all(
            figure.locator(f'path[style*="stroke: {colour}"]').count() for colour in charts.COLOURS[:2]
        )
    assert [each.locator("path").count() for each in tab.locator("#budget-phases").all()] == [2, 3]
    assert tab.locator("h2:text('What differs') + div td:first-child").all_inner_texts() == ["seed", "steps"]
    few, many = tab.locator(".hosts").all_text_contents()
    assert all(f"host-{number}" in few for number in range(3)) and "5 others" in many
    tab.set_viewport_size({"width": 380, "height": 800})
    assert tab.evaluate("document.documentElement.scrollWidth") <= 380
    tab.set_viewport_size({"width": 1280, "height": 800})


def test_a_cheat_is_found_and_what_a_model_wrote_stays_text(show, tmp_path):
    cheat = group(f"\n{MARKUP}\u202e", task=MARKUP, cheat=f"cheat:{MARKUP}")
    write_run(folder := tmp_path / "<b>run, one", 40, group(), {13: cheat})
    tab = show(folder)
    assert not tab.locator("script, img").count() and tab.title() == "swe17: <b>run, one"
    (episode,) = tab.locator(".cheat").all()
    assert not episode.locator(".summary").is_visible()
    episode.locator("summary").click()
    assert episode.locator("summary b").inner_text() == f"cheat:{MARKUP}"
    assert episode.locator(".turn pre").all_inner_texts() == [f"\n{MARKUP}\\u202e"] * 2
    assert episode.locator(".summary pre").inner_text() == "So far: one fix."
    assert episode.locator("h4").count() == 2


@pytest.mark.filterwarnings("error:Glyph")
def test_a_collapsed_fork_of_a_mixture_is_shown_with_its_parent(show, tmp_path):
    parent, source = write_run(tmp_path / "parent", 20, group()), "<img src=x> $x^$ 修复"
    fork = write_run(tmp_path / "<b>fork", 14, group(), {12: group(cheat="cheat:old")}, seed=1)
    change_record(fork, parent=parent.url(""), forked_at=12)
    fork.delete(layout.group(12, "late", 0))
    for step, values in {13: {f"reward/mean/{source}": 0.5}, 14: {"learning_rate": 1e-4}}.items():
        fork.put(layout.metrics(step), documents.encode(StepMetrics(step, values)))
    put_evaluation(fork, 14, 0)
    tab = show(tmp_path / "<b>fork")
    assert "Leaving out" not in tab.stderr and not tab.locator("img, b").count()
    assert tab.title() == "swe17: <b>fork, parent" and "at step 12" in tab.inner_text(".fork")
    notice = tab.inner_text(".collapse")
    assert notice.startswith("<b>fork The run has collapsed") and "to 0.0% at step 14" in notice
    figures = tab.locator(".curves svg").all_text_contents()
    assert len(figures) == tab.locator("#fork").count() == 10
    assert "Learning rate" in figures[8] and f"Reward: {source}" in figures[9]


def test_panels_are_added_for_what_any_step_records():
    interval = {"eval/pass@1/low": 0, "eval/pass@1/high": 1, "eval/pass@1/a/low": 0}
    first = [{"reward/mean/low": 1, "reference_kl": None}, {"reward/mean/a": 0, "teacher_kl": 0.0}]
    assert [*charts.panels([first, [interval | {"eval/pass@1/a": 0.5}]]).items()][len(charts.PANELS) :] == [
        ("teacher_kl", "KL from the teacher"),
        ("reward/mean/a", "Reward: a"),
        ("reward/mean/low", "Reward: low"),
        ("eval/pass@1/a", "Held-out pass@1: a"),
    ]


def test_tokens_are_shaded_by_the_size_of_their_kept_sets(show, tmp_path):
    write_run(tmp_path / "run", 1, group("abcdefgijkmnpqrstuvw"))
    episode = show(tmp_path / "run").locator(".solved").first
    episode.locator("summary").click()
    read = "all => all.map(x => [x.textContent, x.title, getComputedStyle(x).backgroundColor])"
    texts, tips, shades = zip(*episode.locator(".turn").first.locator("span").evaluate_all(read), strict=True)
    assert "".join(texts) == "bcdefgijkmnpqrstuvw"  # the first was the only one that could be drawn
    assert (tips[0], tips[2]) == ("0.5, of 2", "0.25, of 4")
    assert [shades.count(shade) for shade in dict.fromkeys(shades)] == [1, 2, 4, 8, 4]


def test_a_run_with_no_step_and_one_whose_groups_are_pruned(show, tmp_path):
    write_run(tmp_path / "new", 0, group())
    store = write_run(tmp_path / "pruned", 5, group())
    for key in store.list(layout.GROUPS):
        store.delete(key)
    tab = show(tmp_path / "new", tmp_path / "pruned")
    assert all(text in tab.inner_text("body") for text in ("No step has been taken", "No episode is stored"))
    assert tab.locator(".episode").count() == 4


def test_a_run_from_before_a_flag_is_compared_by_what_it_did(tmp_path, capsys):
    write_run(tmp_path / "new", 2, group())
    old = write_run(tmp_path / "old", 2, group())
    newer = ("loss.kind", "loss.kl", "optimizer.schedule")
    change_record(
        old, config={flag: value for flag, value in read_run(old).config.items() if flag not in newer}
    )
    out = tmp_path / "r.html"
    assert call(capsys, "report", f"--run_dir={tmp_path / 'new'},{tmp_path / 'old'}", f"--out={out}")[0] == 0
    differences = out.read_text().split("What differs")[1].split("</table>")[0]
    assert re.findall("<td>(.*?)</td>", differences) == ["loss.kind", "ppo", "masked"]


def test_a_damaged_entry_or_group_hides_only_itself(tmp_path, capsys):
    store = write_run(tmp_path / "run", 2, group())
    for key in (layout.ledger(1), layout.group(0, "host-2", 0)):
        store.put(key, b"x")
    status, _, err = call(capsys, "report", f"--run_dir={tmp_path / 'run'}", f"--out={tmp_path / 'r.html'}")
    assert status == 0 and layout.ledger(1) in err and "host-2" in err
    assert (tmp_path / "r.html").read_text().count("<summary>Step 2,") == 4


@pytest.mark.slow
def test_long_episodes_are_cut_in_the_middle_and_the_page_has_a_bound(tmp_path, capsys, monkeypatch):
    write_run(tmp_path / "run", 9, group("x" * 1200, turns=30), {4: group(cheat="cheat:peeked")})
    monkeypatch.setattr(page, "EPISODE_BYTES", 1_500_000)
    assert call(capsys, "report", f"--run_dir={tmp_path / 'run'}", f"--out={tmp_path / 'r.html'}")[0] == 0
    text = (tmp_path / "r.html").read_text()
    assert 1_000_000 < len(text) < 1_800_000
    assert all(part in text for part in ("200 tokens left out", "32 passages left out", "cheat:peeked"))


def test_a_long_curve_keeps_its_means_and_its_spikes():
    rows = [{"step": step, "x": 1000.0 if step == 4321 else step % 5} for step in range(1, 10_001)]
    steps, mean, low, high = charts.series(rows, "x")
    assert len(steps) == 400 and (steps[0], mean[0], low[0], high[0]) == (13, 2, 0, 4)
    assert high.max() == 1000 and abs(steps[high.argmax()] - 4321) < 13
    active = [{"step": step, "budget/active": int(on)} for step, on in enumerate("0011010")]
    assert charts.budget_phases(active) == [(1.5, 2), (4.5, 1)]


@pytest.mark.parametrize("files", [byte_tokenizer_files, metaspace_tokenizer_files])
def test_the_pieces_of_a_reply_make_up_its_text(files):
    tokenizer, rng = Tokenizer(files()), np.random.default_rng(0)
    for _ in range(50):
        previous, *ids = tokenizer.encode(
            "x" + "".join(rng.choice([" d", "he", "修", "🙂", " ", "\n", "é"], 12))
        )
        pieces = tokenizer.pieces(previous, ids)
        assert len(pieces) == len(ids) and "".join(pieces) == tokenizer.decode_after(previous, ids)
