"""Takes a run back to before its newest object, if that is damaged, as a crash of the disk can leave it."""

from swe17_jax.errors import Damaged
from swe17_jax.progress import say
from swe17_jax.protocols import Store
from swe17_jax.store import documents, layout, ledger
from swe17_jax.store.pins import unpin
from swe17_jax.store.results import Evaluation, StepMetrics
from swe17_jax.store.versions import Manifest
from swe17_jax.train.checkpoints import list_checkpoints


def repair_newest(store: Store) -> None:
    """Sets aside the newest manifest, evaluation, ledger entry or metrics if it is damaged.

    The damaged object is moved last, so a repair that is interrupted is done again at the next start.
    """
    version = documents.count(lambda number: store.get(layout.manifest(number)) is not None) - 1
    if version >= 0 and _is_damaged(store, layout.manifest(version), Manifest):
        for key in store.list(layout.SNAPSHOTS, layout.numbered(layout.SNAPSHOTS, version)):
            store.delete(key)
        unpin(store, version)
        store.delete(layout.evaluation(version))
        _set_aside(store, layout.manifest(version), "its weights will be published again")
    elif version >= 0 and _is_damaged(store, layout.evaluation(version), Evaluation):
        _set_aside(store, layout.evaluation(version), "that version will be evaluated again")

    step = ledger.count_steps(store)
    damaged = [
        key
        for key, kind in ((layout.metrics(step), StepMetrics), (layout.ledger(step), ledger.Entry))
        if step and _is_damaged(store, key, kind)
    ]
    checkpoints = list_checkpoints(store)
    if damaged and checkpoints and checkpoints[0].step < step:
        for checkpoint in (each for each in checkpoints if each.step >= step):
            store.delete(checkpoint.record)
        if layout.metrics(step) not in damaged:
            store.delete(layout.metrics(step))
        for key in damaged:
            _set_aside(store, key, f"step {step} will be taken again")


def _is_damaged(store: Store, key: str, kind: type) -> bool:
    try:
        documents.read(store, key, kind)
    except Damaged:
        return True
    return False


def _set_aside(store: Store, key: str, consequence: str) -> None:
    store.put(f"{layout.DAMAGED}/{key}", store.get(key) or b"")
    store.delete(key)
    say(f"{store.url(key)} is damaged, and has been moved to {layout.DAMAGED}/; {consequence}")
