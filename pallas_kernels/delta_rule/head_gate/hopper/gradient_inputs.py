"""What the gradient kernel reads, and its copies of q, k and the gates."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.scan.chunks import States
from pallas_kernels.delta_rule.scan.hopper.loader import Loader, WorkItem
from pallas_kernels.delta_rule.scan.hopper.pipeline import window
from pallas_kernels.mosaic.masks import indices
from pallas_kernels.mosaic.moves import Window
from pallas_kernels.mosaic.permuted import load_permuted
from pallas_kernels.mosaic.tiles import widen
from pallas_kernels.runtime.launch import Index, Ref


class ChunkGates(NamedTuple):
    """As they are stored."""

    g: Array
    beta: Array
    ill_conditioned: Array


class GradientInputs(NamedTuple):
    """A launch argument. Most of E lies in the kernel's outputs; see `Errors`."""

    tokens: Tokens  # With dO for v.
    d_values: Ref
    states: States
    d_states: States
    ill_conditioned: Ref  # As in `ScanOutputs`.
    other_errors: Ref | None

    def fetch_keys(self, loader: Loader, position: Index, key_head: Index) -> None:
        for which, ref in enumerate((self.tokens.q, self.tokens.k)):
            source, memory = window(ref, position, key_head, loader.half), loader.memory
            tile = memory.staging.at[loader.half, which]
            plgpu.copy_gmem_to_smem(source, tile, memory.keys_arrived.at[loader.half])

    def fetch(self, loader: Loader, item: WorkItem) -> ChunkGates:
        """Starts the copies of a head's tiles, and loads its gates."""
        loader.fetch_tiles(item)
        position, end = item.chunk.position, item.chunk.sequence.end
        corner = jnp.where(item.exists, position, 0), item.head
        g, beta = (
            Window(ref, corner, (0,)).read(jnp.where(item.exists, end - position, 0))
            for ref in (self.tokens.g, self.tokens.beta)
        )
        return ChunkGates(g, beta, self.ill_conditioned[corner])


def take_keys(loader: Loader, tokens: Index) -> list[Array]:
    """Loads this warpgroup's half of q and k, in permuted order and with 0 past the last token."""
    plgpu.barrier_wait(loader.memory.keys_arrived.at[loader.half])
    permuted = (load_permuted(loader.memory.staging.at[loader.half, which]) for which in range(2))
    return [jnp.where(indices(0) < tokens, widen(x), 0.0) for x in permuted]
