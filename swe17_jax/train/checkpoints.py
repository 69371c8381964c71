"""Asynchronous Orbax checkpoints of the trainer's state."""

import orbax.checkpoint as ocp

from swe17_jax.errors import Error
from swe17_jax.protocols import Store
from swe17_jax.store import layout
from swe17_jax.train.step import TrainState

_KEPT = 2  # the latest; checkpoint 0 stays as well, since the ledger starts there


class Checkpoints:
    def __init__(self, store: Store) -> None:
        self._url = store.url(layout.CHECKPOINTS)
        policies = ocp.checkpoint_managers
        keep = policies.AnyPreservationPolicy([policies.LatestN(_KEPT), policies.CustomSteps([0])])
        options = ocp.CheckpointManagerOptions(preservation_policy=keep)
        self._manager = ocp.CheckpointManager(self._url, options=options)

    @property
    def latest(self) -> int | None:
        """The last step saved, or being saved. One left half-written by a crash does not count."""
        return self._manager.latest_step()

    def save(self, step: int, state: TrainState) -> None:
        """Returns once the state is copied. A failure of the last save is raised here, or by `close`."""
        if step != self.latest and not self._manager.save(
            step, args=ocp.args.StandardSave(state), force=True
        ):
            raise Error(f"checkpoint {step} was not saved in {self._url}")

    def restore(self, step: int, abstract: TrainState) -> TrainState:
        try:
            return self._manager.restore(step, args=ocp.args.StandardRestore(abstract))
        except Exception as error:  # Orbax wraps some of tensorstore's in a bare Exception
            cause = str(error).split("\n")[0][:200]
            raise Error(
                f"checkpoint {self._url}/{step} cannot be read ({cause}); "
                "move it away to resume from the one before"
            ) from error

    def close(self) -> None:
        self._manager.close()
