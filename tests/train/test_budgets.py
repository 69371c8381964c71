"""The length penalty in a real trainer."""

import pytest

from swe17_jax.recipe.length_penalty import LengthConfig
from swe17_jax.report.metrics import read_metrics
from swe17_jax.store import layout
from swe17_jax.store.ledger import Entry, read_ledger
from swe17_jax.train.audit import audit
from tests.recipe.test_length_penalty import group
from tests.train.script import Script, alter, lose_checkpoint, method, trainer, upload

LENGTH = LengthConfig("alternating", phase_steps=1, turn_cost=0)
HARD = group((1, 9), (0, 4), task="hard")
# The first has no signal in a free phase, but fixes a budget of 6. The last two have signal only through it.
GROUPS = [group((1, 4), (1, 8)), HARD, group((1, 7), (1, 5)), HARD, group((1, 6), (1, 7), (1, 30))]


def train(store, steps):
    def feed():
        """One group at a time, so that their order is not left to the lot."""
        sent = len(store.list(layout.GROUPS))
        intake = made._steps.chooser.intake
        if (
            sent < len(GROUPS)
            and len(intake._seen) == sent
            and not intake._pending
            and made._steps.chooser.missing
        ):
            upload(store, GROUPS[sent], first=sent)

    made = trainer(store, steps, Script(store, feed), length=LENGTH)
    made.train()


@pytest.mark.parametrize("restart", ["never", "from its checkpoint", "from the ledger"])
def test_a_budget_stays_fixed_through_a_restart_and_replays(store, restart):
    if restart != "never":
        train(store, 3)
    if restart == "from the ledger":
        lose_checkpoint(store, 3)
    train(store, 4)

    entries, rows = list(read_ledger(store)), read_metrics(store)[1:]
    assert [entry.budgets for entry in entries] == [{"task": 6}, {}, {}, {}]
    assert [entry.trained[0].rewards for entry in entries] == [[1, 0], [0.5, 1], [1, 0], [1, 0.5, 0.5]]
    assert [(row["budget/active"], row["reward/mean"]) for row in rows] == [
        (0, 0.75),
        (1, 1),
        (0, 0.5),
        (1, 1),
    ]

    def replay():
        return audit(store, None, lambda _: method(4, length=LENGTH))

    assert replay().matches
    alter(store, layout.ledger(1), Entry, budgets={"task": 8})
    assert replay().problems == ["the rewards of step 2 do not follow from its scores and the budgets"]
