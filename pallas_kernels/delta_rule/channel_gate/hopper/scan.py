"""The scans. Their producers only load what `prepare.py` has written."""

from functools import partial

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.sequences import Rows
from pallas_kernels.delta_rule.channel_gate.buffers import ChannelPrepared
from pallas_kernels.delta_rule.channel_gate.hopper.steps import (
    ARRIVALS,
    STAGES,
    ChannelRing,
    ChannelStep,
    Tile,
)
from pallas_kernels.delta_rule.scan.chunks import Chunk
from pallas_kernels.delta_rule.scan.hopper.pipeline import HALVES, ChunkPlace, barrier, window
from pallas_kernels.delta_rule.scan.hopper.program import Jobs, Program, launch_scans, run_scans
from pallas_kernels.delta_rule.scan.hopper.steps import ConsumerStep, Recurrence
from pallas_kernels.delta_rule.scan.job import Scan, ScanMode
from pallas_kernels.delta_rule.scan.settings import Settings
from pallas_kernels.delta_rule.scan.triton.steps import Operands
from pallas_kernels.mosaic.layouts import SIDE
from pallas_kernels.mosaic.masks import lower_triangle
from pallas_kernels.mosaic.moves import Window, clear_rows, load_tile, store_tile, sync
from pallas_kernels.mosaic.registers import materialize
from pallas_kernels.mosaic.tiles import zeros
from pallas_kernels.runtime.launch import Index, Ref

_CONSUMER_REGISTERS = 208
_Copy = tuple[Ref, int, Ref]  # An array, the half of its channels, and the tile that gets them.


def scan(settings: Settings, rows: Rows, jobs: list[tuple[Scan, Operands]]) -> list[Scan]:
    with_values = [(job, operands.values) for job, operands in jobs]
    return launch_scans(_kda_fused_scan, settings, rows, jobs[0][1].prepared, with_values)


def _kda_fused_scan(settings: Settings, rows: Rows, prepared: ChannelPrepared, jobs: Jobs) -> None:
    scan, values = jobs[0]
    ring = ChannelRing.allocate(values.dtype, 2 - scan.schedule.is_narrow)
    roles = partial(_consume, prepared), partial(_load, prepared)
    run_scans(settings, rows, jobs, ring, roles, _CONSUMER_REGISTERS)


def _load(
    prepared: ChannelPrepared, program: Program, values_ref: Ref, ring: ChannelRing, parity: Index
) -> None:
    head, rounded = program.head, prepared.rounded
    arrays = {Tile.READ: rounded.read, Tile.WRITTEN: rounded.written, Tile.INVERSE: rounded.inverse}
    if program.scan.mode is not ScanMode.ERRORS:
        arrays[Tile.QUERIES] = prepared.queries

    def body(step: Index, place: ChunkPlace, following: ChunkPlace) -> None:
        if program.scan.schedule.is_narrow:  # The memory has time to spare, and the steps do not.
            plgpu.async_prefetch(window(values_ref, place.position, head, program.block))
        sequence = program.rows.sequence_at(program.row, place.position)
        entry = Chunk(program.settings, sequence, place.position).entry
        vectors = [Window(prepared.decay, (entry, head, i * SIDE), (2,)).read() for i in HALVES]
        assert prepared.ill_conditioned is not None
        flag = prepared.ill_conditioned[entry, head]
        pl.when(step >= STAGES)(lambda: plgpu.barrier_wait(barrier(ring.consumed, step - STAGES)))
        for index, values in enumerate(vectors):
            ring.decay(step, index)[...] = values
        ring.flag(step)[...] = flag
        copies = [
            (ref, half, ring.tile(step, which + half))
            for which, ref in arrays.items()
            for half in range(ref.shape[2] // SIDE)
        ]
        for _ in range(len(copies), ARRIVALS):
            plgpu.barrier_arrive(barrier(ring.arrived, step))
        _fetch(copies, place, head, barrier(ring.arrived, step))
        _unpack(ring.tile(step, Tile.INVERSE), ring.tile(step, Tile.SCORES))
        plgpu.barrier_arrive(barrier(ring.prepared, step))

    program.tokens.for_every_second(parity, body)


def _unpack(inverse_ref: Ref, scores_ref: Ref) -> None:
    """Parts T from P, which have arrived in T's tile; see `ChannelPrepared`."""
    blank = zeros(jnp.bfloat16)
    store_tile(scores_ref, jnp.where(lower_triangle(), load_tile(inverse_ref), blank))
    below = load_tile(inverse_ref, transpose=True)
    unit = jnp.where(lower_triangle(), blank + 1, blank)
    inverse = materialize(jnp.where(lower_triangle(1), below, unit))
    sync()
    store_tile(inverse_ref, inverse)
    sync(fence=True)


def _consume(
    prepared: ChannelPrepared, program: Program, values: Ref, ring: ChannelRing, half: Index
) -> None:
    is_narrow = program.scan.schedule.is_narrow

    def borrow(step: ConsumerStep, name: str, keys: int, inverse: int) -> None:
        """Fetches the remainders of Kr or Kw, and of T, into tiles that have been used."""
        low, meet = prepared.remainders, partial(sync, first_two=not is_narrow)
        assert low is not None
        copies = [(getattr(low, name), i, ring.tile(step.number, keys + i)) for i in HALVES]
        copies.append((low.inverse, 0, ring.tile(step.number, inverse)))
        meet()
        pl.when(half == 0)(lambda: _fetch(copies, step.place, program.head, ring.borrowed))
        meet()

    own = Recurrence(ring, values, partial(ChannelStep, ring=ring, borrow=borrow))
    pl.when(half == 0 if is_narrow else True)(lambda: program.run(own, half))


def _fetch(copies: list[_Copy], place: ChunkPlace, head: Index, arrival: Ref) -> None:
    for ref, half, tile in copies:
        plgpu.copy_gmem_to_smem(window(ref, place.position, head, half), tile, arrival)
    plgpu.barrier_wait(arrival)

    @pl.when(place.tokens < SIDE)
    def _() -> None:  # The rows after the sequence may hold NaN.
        for *_, tile in copies:
            clear_rows(tile, place.tokens)

    sync(fence=True)
