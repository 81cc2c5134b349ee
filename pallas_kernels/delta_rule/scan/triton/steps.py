"""What the scan asks of a variant, and the loop over its steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.tiles import Span, ceil_div, iota, load
from pallas_kernels.delta_rule.scan.chunks import Chunk
from pallas_kernels.delta_rule.scan.settings import Settings
from pallas_kernels.runtime.launch import Index, Ref

_FLAGS_AT_ONCE = 128


@dataclass(frozen=True)
class Step(ABC):
    """A chunk, for one block of columns of one value head.

    The columns of the state do not mix, so a program keeps a block of them in registers. All tiles
    are transposed, which makes each result the left operand of the next matmul: the only one that
    the tensor cores take from registers.
    """

    operands: "Operands"
    chunk: Chunk
    head: Index
    columns: Span
    compensated: bool  # See `numerics.ILL_CONDITIONED`.

    @abstractmethod
    def forward_step(self, state: Array) -> tuple[Array, Array]:
        """Takes Sᵀ, and returns S'ᵀ and Eᵀ."""

    @abstractmethod
    def output(self, state: Array, errors: Array) -> Array:
        """Oᵀ, from Sᵀ and Eᵀ."""

    @abstractmethod
    def backward_step(self, d_state: Array) -> tuple[Array, Array]:
        """Takes dS'ᵀ, and returns dSᵀ and dVᵀ."""

    def _values(self) -> Array:
        tile = load(self.operands.values, self.chunk.tokens, self.head, self.columns)
        return tile.T.astype(jnp.float32)


class Operands(NamedTuple):
    """A launch argument: a variant's step, and what that reads."""

    step: type[Step]
    q: Ref  # q and k are None if the prepared arrays replace them.
    k: Ref
    values: Ref  # v in a forward scan, dO in a reverse one.
    prepared: Any  # The variant's record. It has `ill_conditioned` and `retention` for each chunk.


def take_steps(
    settings: Settings,
    operands: Operands,
    head: Index,
    columns: Span,
    chunk_at: Callable[[Array], Chunk],
    count: Index,
    take: Callable[[Step, Array], Array],
    state: Array,
) -> Array:
    """Folds `take` over `count` chunks, compensated from the first ill-conditioned one on.

    These are two loops, since a branch in one would keep Triton from prefetching the next chunk.
    """

    def step(i: Array, state: Array, *, compensated: bool = False) -> Array:
        return take(operands.step(operands, chunk_at(i), head, columns, compensated), state)

    flags = operands.prepared.ill_conditioned
    if flags is None or settings.compensates_all:
        return lax.fori_loop(0, count, partial(step, compensated=settings.compensates_all), state)

    def search(block: Array, found: Array) -> Array:
        steps = jnp.minimum(block * _FLAGS_AT_ONCE + iota((_FLAGS_AT_ONCE,), 0), count - 1)
        return jnp.min(
            jnp.where(flags[chunk_at(steps).entry, head] != 0, jnp.minimum(steps, found), found)
        )

    plain = lax.fori_loop(0, ceil_div(count, _FLAGS_AT_ONCE), search, jnp.int32(count))
    # Triton fetches nothing early in a `while`, and so needs no more shared memory for it.
    return lax.while_loop(
        lambda carry: count - carry[0] > 0,  # Pallas would turn `<` into a `for`.
        lambda carry: (carry[0] + 1, step(*carry, compensated=True)),
        (plain, lax.fori_loop(0, plain, step, state)),
    )[1]
