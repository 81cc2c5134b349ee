"""The passes of the chunked rule: what comes before and after the kernels of a variant."""

import importlib
from dataclasses import replace
from typing import Literal, Protocol

from jax import Array, lax

from pallas_kernels.common.sequences import Rows
from pallas_kernels.common.slots import Slots
from pallas_kernels.common.state_buffers import StateBuffers
from pallas_kernels.delta_rule.common.arguments import Arguments, Options, Tokens
from pallas_kernels.delta_rule.common.gates import activate_gates, raw_gradients
from pallas_kernels.delta_rule.common.states import BackwardIO, StateIO
from pallas_kernels.delta_rule.recurrent.kernel import recur
from pallas_kernels.delta_rule.routing import route
from pallas_kernels.runtime.launch import InPlace, Output

Backend = Literal["triton", "hopper"]


class Passes(Protocol):
    """What a variant's kernels do for flat tokens."""

    def forward(
        self, rows: Rows, tokens: Tokens, options: Options, state_io: StateIO, out: Output | InPlace
    ) -> tuple[Array, StateBuffers]:
        """The output, and the final states."""

    def backward(
        self, rows: Rows, tokens: Tokens, options: Options, state_ios: BackwardIO, d_out: Array
    ) -> tuple[Tokens, StateBuffers]:
        """The gradients of the tokens and of the initial states. Parameters' are by row."""

    def summarize(self, rows: Rows, tokens: Tokens, options: Options) -> tuple[Array, Array]:
        """S₀ and M at each row's end, or at its start in reverse; see `scan/splits.py`."""


def forward(backend: Backend, call: Arguments, options: Options) -> tuple[Array, Array | None]:
    """The output, and the final states or the pool."""
    (passes, options), rows, tokens = _find(backend, call, options), call.rows(), call.tokens.flat()
    slots = Slots.of(rows, call.indices, call.state, checked=True)
    state_io = StateIO(call.order(options), call.buffers(options), slots)
    target: Output | InPlace = Output.like(tokens.v)
    if call.may_hold_decode_steps(options):
        rows = route(rows, slots, len(call.tokens.v))
        decoded, buffers = recur(rows, tokens, options, state_io)
        target, state_io = InPlace(decoded), state_io._replace(buffers=buffers.resumed())
    out, buffers = passes.forward(rows, _activated(tokens, options), options, state_io, target)
    if backend == "hopper":  # If a `lax.scan` stacks it, XLA would rerun the kernel, not copy it.
        out = lax.optimization_barrier(out)
    return out.reshape(call.tokens.v.shape), buffers.result(call.final(options))


def backward(
    backend: Backend, call: Arguments, options: Options, d_out: Array, d_final: Array | None
) -> Arguments:
    """The gradients of the tokens and of the initial state."""
    (passes, options), rows, raw = _find(backend, call, options), call.rows(), call.tokens.flat()
    order, state, batch = call.order(options), call.state, len(d_out)
    state_ios = BackwardIO(
        StateIO(order, StateBuffers.of(state, None)),
        StateIO(order, StateBuffers.of(d_final, None if state is None else Output.like(state))),
    )
    tokens = _activated(raw, options)
    found, buffers = passes.backward(
        rows, tokens, options, state_ios, d_out.reshape(tokens.v.shape)
    )
    if tokens is not raw:
        d_gates = raw_gradients(raw.gates, options.lower_bound, found.g, batch, options.card)
        found = found._replace(**d_gates._asdict())
    found = found.map_tokens(lambda x: x.reshape(batch, -1, *x.shape[1:]))
    return Arguments(found, buffers.result(state))


def summarize(backend: Backend, call: Arguments, options: Options) -> tuple[Array, Array]:
    passes, options = _find(backend, call, options)
    return passes.summarize(call.rows(), call.tokens.flat(), options)


def _find(backend: Backend, call: Arguments, options: Options) -> tuple[Passes, Options]:
    """Mosaic kernels use private interfaces of JAX, and so are imported only when they are run."""
    module = importlib.import_module(f"{__package__}.{call.tokens.variant.folder}.{backend}.passes")
    return module.PASSES, replace(options, chunk=64) if backend == "hopper" else options


def _activated(tokens: Tokens, options: Options) -> Tokens:
    if tokens.a_log is None or tokens.variant.activates_gates:
        return tokens
    return tokens._replace(**activate_gates(tokens.gates, options.lower_bound)._asdict())
