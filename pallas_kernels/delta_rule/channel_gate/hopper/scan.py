"""The scans. Their producers only load what `prepare.py` has written."""

from functools import partial

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.sequences import Rows
from pallas_kernels.delta_rule.channel_gate.hopper.steps import (
    STAGES,
    ChannelRing,
    ChannelStep,
    Tile,
)
from pallas_kernels.delta_rule.scan.chunks import Chunk
from pallas_kernels.delta_rule.scan.hopper.pipeline import (
    HALVES,
    WARPS,
    ChunkPlace,
    barrier,
    run_roles,
    window,
)
from pallas_kernels.delta_rule.scan.hopper.program import Program
from pallas_kernels.delta_rule.scan.hopper.steps import ConsumerStep, Recurrence
from pallas_kernels.delta_rule.scan.job import Scan, ScanMode
from pallas_kernels.delta_rule.scan.settings import Settings
from pallas_kernels.delta_rule.scan.triton.steps import Operands
from pallas_kernels.mosaic.layouts import SIDE
from pallas_kernels.mosaic.moves import Window, clear_rows, sync, sync_first_two
from pallas_kernels.runtime.launch import Index, Ref, launch

_CONSUMER_REGISTERS = 208
_Copy = tuple[Ref, int, Ref]  # An array, the half of its channels, and the tile that gets them.


def scan(settings: Settings, rows: Rows, operands: Operands, job: Scan) -> Scan:
    rows, programs = rows.for_mosaic(), job.programs(settings)
    return launch(
        _kda_fused_scan, settings, rows, operands, job, programs=programs, warps=WARPS, mosaic=True
    )[-1]


def _kda_fused_scan(settings: Settings, rows: Rows, operands: Operands, scan: Scan) -> None:
    program = Program.of(settings, rows, scan, lax.axis_index("program"))
    head, row, is_narrow = program.head, program.row, scan.schedule.is_narrow
    prepared = operands.prepared
    arrays = {
        Tile.READ: prepared.rounded.read,
        Tile.WRITTEN: prepared.rounded.written,
        Tile.INVERSE: prepared.rounded.inverse,
    }
    if scan.mode is not ScanMode.ERRORS:
        arrays |= {Tile.QUERIES: prepared.queries, Tile.SCORES: prepared.scores}

    def load(ring: ChannelRing, parity: Index) -> None:
        def body(step: Index, place: ChunkPlace, _: ChunkPlace) -> None:
            sequence = rows.sequence_at(row, place.position)
            entry = Chunk(settings, sequence, place.position).entry
            vectors = [Window(prepared.decay, (entry, head, i * SIDE), (2,)).read() for i in HALVES]
            flag = prepared.ill_conditioned[entry, head]
            pl.when(step >= STAGES)(
                lambda: plgpu.barrier_wait(barrier(ring.consumed, step - STAGES))
            )
            for index, values in enumerate(vectors):
                ring.decay(step, index)[...] = values
            ring.flag(step)[...] = flag
            copies = [
                (ref, half, ring.tile(step, which + half))
                for which, ref in arrays.items()
                for half in range(ref.shape[2] // SIDE)
            ]
            _fetch(copies, place, head, barrier(ring.arrived, step))
            plgpu.barrier_arrive(barrier(ring.prepared, step))

        program.tokens.for_every_second(parity, body)

    def run(ring: ChannelRing, half: Index) -> None:
        def borrow(step: ConsumerStep, name: str, keys: int, inverse: int) -> None:
            """Fetches the remainders of Kr or Kw, and of T, into tiles that have been used."""
            low, meet = prepared.remainders, sync if is_narrow else sync_first_two
            copies = [(getattr(low, name), i, ring.tile(step.number, keys + i)) for i in HALVES]
            copies.append((low.inverse, 0, ring.tile(step.number, inverse)))
            meet()
            pl.when(half == 0)(lambda: _fetch(copies, step.place, head, ring.borrowed))
            meet()

        own = Recurrence(ring, operands.values, partial(ChannelStep, ring=ring, borrow=borrow))
        pl.when(half == 0 if is_narrow else True)(lambda: program.run(own, half))

    copies = sum(x.shape[2] // SIDE for x in arrays.values())
    ring = ChannelRing.allocate(operands.values.dtype, copies, 2 - is_narrow)
    run_roles(ring, run, load, _CONSUMER_REGISTERS)


def _fetch(copies: list[_Copy], place: ChunkPlace, head: Index, arrival: Ref) -> None:
    for ref, half, tile in copies:
        plgpu.copy_gmem_to_smem(window(ref, place.position, head, half), tile, arrival)
    plgpu.barrier_wait(arrival)

    @pl.when(place.tokens < SIDE)
    def _() -> None:  # The rows after the sequence may hold NaN.
        for *_, tile in copies:
            clear_rows(tile, place.tokens)

    sync(fence=True)
