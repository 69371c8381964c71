"""What every kernel for paged attention is given, and what it must do."""

import abc
import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

Pages = tuple[jax.Array, ...]  # a kernel's own arrays, each with one entry a page along its first axis


class Runs(NamedTuple):
    """Which contexts the tokens of a pass continue.

    A run is the newest tokens of one context. The runs lie end to end, and padding follows them. Runs that
    are not used come last, and have size 0.
    """

    sizes_R: jax.Array
    lengths_R: jax.Array  # of each context, with its run
    table_RN: jax.Array  # each context's pages in order, and then any valid page

    @property
    def starts_R(self) -> jax.Array:
        """The index of each run's first token."""
        return jnp.cumsum(self.sizes_R) - self.sizes_R

    def locate(self, tokens: int) -> tuple[jax.Array, jax.Array]:
        """Returns each token's run, and its position in that context. Padding has position -1."""
        index_T, ends_R = jnp.arange(tokens), jnp.cumsum(self.sizes_R)
        run_T = jnp.sum(ends_R[:-1] <= index_T[:, None], -1)
        return run_T, jnp.where(index_T < ends_R[-1], index_T + (self.lengths_R - ends_R)[run_T], -1)


@dataclasses.dataclass(frozen=True)
class Kernel(abc.ABC):
    """Stores keys and values in pages, and attends to them. Every size is that of one device's share.

    With latent attention a token has two queries. The first meets the keys and the second the values, and the
    two products are added.
    """

    page_size: int
    heads: int  # key-value heads
    group: int  # query heads for each
    key_size: int
    value_size: int
    latent: bool = False

    head_axis: ClassVar[int] = 0  # of a page

    def page_shapes(self) -> list[tuple[int, ...]]:
        """Returns the shape of a page in each array. By default, there is one of keys and one of values."""
        return [(self.heads, self.page_size, size) for size in (self.key_size, self.value_size)]

    def write(
        self, pages: Pages, page_T: jax.Array, offset_T: jax.Array, k_THC: jax.Array, v_THC: jax.Array
    ) -> Pages:
        """Stores each token's key and value. A token whose page is past the last is dropped."""
        at = page_T[:, None], jnp.arange(self.heads), offset_T[:, None]
        return tuple(x.at[at].set(new, mode="drop") for x, new in zip(pages, (k_THC, v_THC), strict=True))

    @abc.abstractmethod
    def prepare(self, runs: Runs, tokens: int) -> Any:
        """Works out what a pass will read, once for all layers. Returns arrays that `attend` takes."""

    @abc.abstractmethod
    def attend(self, pages: Pages, first: jax.Array, reads: Any, *queries_THGC: jax.Array) -> jax.Array:
        """Mixes the values of each token's context, up to itself: [T, H, G, C]. Padding gets zeros.

        The queries come already scaled. The table's page numbers count from page `first`.
        """
