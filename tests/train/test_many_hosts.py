"""The trainer's requests do not grow with the run. tests/long/many_hosts.py runs the long form."""

from swe17_jax.store import layout
from tests.train.fleet import lengthen, restart, run_with_hosts


def test_requests_per_step_do_not_grow_with_a_thousand_hosts(store):
    tallies, uploaded = run_with_hosts(store, hosts=1000, at_once=100, steps=20, span=4, max_staleness=1)
    assert uploaded == len(store.list(layout.HOST_STATUS)) == 1000
    _, early, *_, late, _ = spans = [
        tally.summary() for tally in tallies
    ]  # the ends start and finish the run

    # A polling thread may make a request just before or just after the end of a span.
    assert late["other_distinct_requests"] <= early["other_distinct_requests"] + 5 < 100
    assert [span["group_reads"] for span in spans] == [200] * 5  # each once
    for span in spans:
        assert max(span["most_keys_in_a_listing"].values()) <= 400  # three rounds, and one if a poll is late


def test_a_restarts_requests_grow_only_with_the_logarithm_of_the_runs_length(store):
    def restart_after(steps):
        lengthen(store, steps)
        return restart(store, steps)

    short, long = restart_after(16), restart_after(512)
    # Two searches, of the ledger and the versions, each make two more requests for each doubling.
    assert len(long.requests) <= len(short.requests) + 2 * 2 * 5 + 5
    assert long.listed[layout.GROUPS] == short.listed[layout.GROUPS] > 0
    assert max(long.listed.values()) < 100
