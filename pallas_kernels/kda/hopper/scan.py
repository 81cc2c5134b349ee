"""The scans, with the scanning warpgroups of `delta_rule/hopper`. The other two only load."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.sequences import Rows
from pallas_kernels.common.stored import Stored
from pallas_kernels.delta_rule.common.chunks import Chunk
from pallas_kernels.delta_rule.common.edges import Edges
from pallas_kernels.delta_rule.common.settings import Settings, Split
from pallas_kernels.delta_rule.hopper.pipeline import (
    HALVES,
    WARPS,
    ChunkPlace,
    RuleInputs,
    barrier,
    run_roles,
    window,
)
from pallas_kernels.delta_rule.hopper.program import Program, Scan
from pallas_kernels.delta_rule.hopper.scanner import Scanner
from pallas_kernels.delta_rule.triton.scan import Written, Yield
from pallas_kernels.delta_rule.triton.summary import piece_starts
from pallas_kernels.kda.hopper.steps import SLOTS, Ring, RingStep, Tile
from pallas_kernels.kda.prepare import ChannelPrepared
from pallas_kernels.kda.steps import ChannelOperands
from pallas_kernels.mosaic.moves import Window, clear_rows, sync, sync_first_two
from pallas_kernels.mosaic.tiles import SIDE
from pallas_kernels.runtime.launch import Index, Ref, launch

_SCANNER_REGISTERS = 208
_Copy = tuple[Ref, int, Ref]  # An array, the half of its channels, and the tile that gets them.


def scan(
    what: Yield,
    settings: Settings,
    rows: Rows,
    split: Split,
    operands: ChannelOperands,
    edges: Edges,
    written: Written,
) -> tuple[Stored, Written]:
    starts = piece_starts(settings, rows, split, operands, edges, reverse=what.in_reverse)
    scan = Scan(what, len(operands.values) // rows.length, split, starts, edges, written)
    *_, scan = launch(
        _kda_fused_scan,
        *(settings, rows.for_mosaic(), operands, scan),
        programs=scan.programs(settings),
        warps=WARPS,
        mosaic=True,
    )
    return scan.edges.stored, scan.written


def _kda_fused_scan(settings: Settings, rows: Rows, operands: ChannelOperands, scan: Scan) -> None:
    program = Program.of(settings, rows, scan, lax.axis_index("program"))
    head, row, is_narrow = program.head, program.row, scan.split.is_narrow
    prepared = operands.prepared
    flags: Ref = prepared.is_crowded
    arrays = {
        Tile.READ: prepared.rounded.read,
        Tile.WRITTEN: prepared.rounded.written,
        Tile.INVERSE: prepared.rounded.inverse,
    }
    if scan.what is not Yield.ERRORS:
        arrays |= {Tile.QUERIES: prepared.queries, Tile.SCORES: prepared.scores}

    class ChannelScanner(Scanner):
        def begin_step(self, number: Index, place: ChunkPlace, *fields: Any) -> Any:
            borrow = _borrower(self, prepared, number, place, is_narrow)
            return RingStep._make((self.shared, number, *fields, borrow))

        def refine(self, number: Index) -> None:
            """The remainders are in global memory, and the step fetches them when it has room."""

    def load(ring: Ring, parity: Index) -> None:
        def body(step: Index, place: ChunkPlace, _: ChunkPlace) -> None:
            sequence = rows.sequence_at(row, place.position)
            slot = Chunk(settings, sequence, place.position).slot
            vectors = [Window(prepared.decay, (slot, head, i * SIDE), (2,)).read() for i in HALVES]
            flag = flags[slot, head]
            pl.when(step >= SLOTS)(lambda: plgpu.barrier_wait(barrier(ring.consumed, step - SLOTS)))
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

    def run(ring: Ring, half: Index) -> None:
        inputs = RuleInputs(None, None, operands.values, None, None)
        own = partial(program.run, partial(ChannelScanner, inputs=inputs), ring, half)
        pl.when(half == 0 if is_narrow else True)(own)

    copies = sum(x.shape[2] // SIDE for x in arrays.values())
    ring = Ring.allocate(operands.values.dtype, copies, 2 - is_narrow)
    run_roles(ring, run, load, _SCANNER_REGISTERS)


def _borrower(
    scanner: Scanner, prepared: ChannelPrepared, number: Index, place: ChunkPlace, is_alone: bool
) -> Callable[[str, int, int], None]:
    meet = sync if is_alone else sync_first_two

    def borrow(name: str, keys: int, inverse: int) -> None:
        """Fetches the remainders of Kr or Kw, and of T, into tiles that have been used."""
        ring, remainders = scanner.shared, prepared.remainders
        assert remainders is not None
        copies = [(getattr(remainders, name), i, ring.tile(number, keys + i)) for i in HALVES]
        copies.append((remainders.inverse, 0, ring.tile(number, inverse)))
        meet()
        pl.when(scanner.half == 0)(lambda: _fetch(copies, place, scanner.head, ring.borrowed))
        meet()

    return borrow


def _fetch(copies: list[_Copy], place: ChunkPlace, head: Index, arrival: Ref) -> None:
    for ref, half, tile in copies:
        plgpu.copy_gmem_to_smem(window(ref, place.position, head, half), tile, arrival)
    plgpu.barrier_wait(arrival)

    @pl.when(place.tokens < SIDE)
    def _() -> None:  # The rows after the sequence may hold NaN.
        for *_, tile in copies:
            clear_rows(tile, place.tokens)

    sync(fence=True)
