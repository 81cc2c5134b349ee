"""The staging buffer that TMA fills with a warpgroup's next q, k and g."""

from typing import NamedTuple

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.delta_rule.channel_gate.hopper.channels import ChunkSource
from pallas_kernels.delta_rule.common.arguments import Tokens
from pallas_kernels.delta_rule.scan.hopper.pipeline import HALVES
from pallas_kernels.mosaic.layouts import SIDE, tiles
from pallas_kernels.mosaic.moves import clear_rows, sync
from pallas_kernels.mosaic.permuted import load_permuted
from pallas_kernels.runtime.launch import Index, Ref


class Staging(NamedTuple):
    arrays: list[Ref]  # The halves of q, k and g. A float32 g has no room, and waits in L2.
    arrived: Ref

    @classmethod
    def allocate(cls, tokens: Tokens, warpgroups: int) -> "Staging":
        narrow = [x for x in (tokens.q, tokens.k, tokens.g) if x.dtype.itemsize == 2]
        arrived = plgpu.Barrier(num_arrivals=len(narrow) * len(HALVES), num_barriers=warpgroups)
        return cls([tiles((warpgroups, len(HALVES)), x.dtype) for x in narrow], arrived)

    def of_warpgroup(self, index: Index) -> "Staging":
        return Staging([x.at[index] for x in self.arrays], self.arrived.at[index])

    def fetch(self, source: ChunkSource) -> None:
        for half in HALVES:
            for which, tile in enumerate(source.windows(half)):
                if which < len(self.arrays):
                    plgpu.copy_gmem_to_smem(tile, self.arrays[which].at[half], self.arrived)
                else:
                    plgpu.async_prefetch(tile)

    def take(self, source: ChunkSource) -> list[list[Array]]:
        """q, k and g of each half, permuted. The next fetch has to wait for a barrier."""
        plgpu.barrier_wait(self.arrived)

        @pl.when(source.chunk.length < SIDE)
        def _() -> None:  # The next sequence may hold NaN.
            for tile in (x.at[half] for x in self.arrays for half in HALVES):
                clear_rows(tile, source.chunk.length)
            sync()

        def read(half: int) -> list[Array]:
            found = [load_permuted(x.at[half]) for x in self.arrays]
            return found if len(found) == 3 else [*found, source.gates(half)]

        return [read(half) for half in HALVES]
