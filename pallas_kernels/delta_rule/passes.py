"""The passes of the chunked rule: what comes before and after the kernels of a variant."""

import importlib
from dataclasses import replace
from functools import partial
from typing import Literal, Protocol

from jax import Array, lax

from pallas_kernels.common.slots import Slots
from pallas_kernels.common.state_buffers import StateBuffers
from pallas_kernels.delta_rule.common.arguments import Arguments, Options, Tokens
from pallas_kernels.delta_rule.common.gates import activate_gates, raw_gradients
from pallas_kernels.delta_rule.common.states import BackwardIO, StateIO
from pallas_kernels.delta_rule.recurrent.kernel import recur
from pallas_kernels.delta_rule.resume import resume
from pallas_kernels.delta_rule.routing import route
from pallas_kernels.delta_rule.scan.chains import merge_chains
from pallas_kernels.delta_rule.scan.job import Scan, ScanOutputs
from pallas_kernels.delta_rule.scan.join import compose
from pallas_kernels.delta_rule.scan.nodes import cut_tree
from pallas_kernels.delta_rule.scan.schedule import choose_node_size
from pallas_kernels.delta_rule.scan.settings import Problem, choose_settings
from pallas_kernels.delta_rule.scan.splits import Summaries
from pallas_kernels.delta_rule.scan.tree import join_tree
from pallas_kernels.runtime.launch import InPlace, Output, Ref

Backend = Literal["triton", "hopper"]


class Passes(Protocol):
    """What a variant's kernels do."""

    def forward(self, problem: Problem, state_io: StateIO, out: ScanOutputs) -> Scan:
        """The scan that has written the output and the final states."""

    def backward(self, problem: Problem, io: BackwardIO, d_out: Array) -> tuple[Tokens, Scan]:
        """The tokens' gradients, the parameters' by row, and the reverse scan."""

    def summarize(self, problem: Problem, reverse: bool) -> Summaries:
        """The summaries of each row as a whole, or of a tree's nodes; see `scan/splits.py`."""


def forward(backend: Backend, call: Arguments, options: Options) -> tuple[Array, Array | None]:
    """The output, and the final states or the pool."""
    passes, problem = _find(backend, call, options)
    slots = Slots.of(problem.rows, call.indices, call.state, checked=True)
    state_io = StateIO(call.order(options), call.buffers(options), slots)
    target: Output | InPlace = Output.like(problem.tokens.v)

    def scan(problem: Problem, state_io: StateIO, out: Ref) -> tuple[Array, StateBuffers]:
        problem = problem._replace(tokens=_activated(problem.tokens, options))
        state_io, joined = _along_tree(passes, problem, state_io, reverse=False)
        done = passes.forward(problem, state_io, ScanOutputs(out))
        return done.written.tokens, joined or done.state_io.buffers

    if call.may_hold_decode_steps(options) and not options.resumable:
        rows = route(problem.rows, slots, len(call.tokens.v), scans_short=options.invariant)
        decoded, buffers = recur(rows, problem.tokens, options, state_io)
        target, state_io = InPlace(decoded), state_io._replace(buffers=buffers.resumed())
        problem = problem._replace(rows=rows)
    out, buffers = (partial(resume, scan) if options.resumable else scan)(problem, state_io, target)
    if backend == "hopper":  # If a `lax.scan` stacks it, XLA would rerun the kernel, not copy it.
        out = lax.optimization_barrier(out)
    return out.reshape(call.tokens.v.shape), buffers.result(call.final(options))


def backward(
    backend: Backend, call: Arguments, options: Options, d_out: Array, d_final: Array | None
) -> Arguments:
    """The gradients of the tokens and of the initial state."""
    if options.resumable:  # Whatever reads the final state raises here too.
        if call.state is not None:
            raise NotImplementedError("a call that goes on from a resumable state has no gradient")
        options, d_final = replace(options, resumable=False, final_state=False), None
    passes, problem = _find(backend, call, options)
    order, state, batch, raw = call.order(options), call.state, len(d_out), problem.tokens
    problem, d_out = problem._replace(tokens=_activated(raw, options)), d_out.reshape(raw.v.shape)
    d_state = None if state is None else Output.like(state)
    forth, back = (StateIO(order, StateBuffers.of(*x)) for x in ((state, None), (d_final, d_state)))
    forth, _ = _along_tree(passes, problem, forth, reverse=False)
    back, joined = _along_tree(passes, problem.with_values(d_out), back, reverse=True)
    found, reverse = passes.backward(problem, BackwardIO(forth, back), d_out)
    if problem.tokens is not raw:
        d_gates = raw_gradients(raw.gates, options.lower_bound, found.g, batch, options.card)
        found = found._replace(**d_gates._asdict())
    found = found.map_tokens(lambda x: x.reshape(batch, -1, *x.shape[1:]))
    return Arguments(found, (joined or reverse.state_io.buffers).result(state))


def summarize(backend: Backend, call: Arguments, options: Options) -> list[Array]:
    """S₀ and M at each row's end, or at its start in reverse."""
    passes, problem = _find(backend, call, options)
    return compose(problem.settings, passes.summarize(problem, options.reverse))


def _find(backend: Backend, call: Arguments, options: Options) -> tuple[Passes, Problem]:
    """Mosaic kernels use private interfaces of JAX, and so are imported only when they are run."""
    module = importlib.import_module(f"{__package__}.{call.tokens.variant.folder}.{backend}.passes")
    options = replace(options, chunk=64) if backend == "hopper" else options
    settings = choose_settings(call.tokens, options)
    problem = Problem(settings, options.card, call.rows(), call.tokens.flat())
    if call.parents is not None:
        states = {"has_initial": call.state is not None, "has_final": options.final_state}
        rows, parents = problem.rows, call.parents.reshape(-1)
        if not any(states.values()):
            rows, parents = merge_chains(rows, parents, problem.tokens)
        rows, nodes = cut_tree(rows, parents, choose_node_size(problem), **states)
        problem = problem._replace(rows=rows, nodes=nodes)
    return module.PASSES, problem


def _along_tree(
    passes: Passes, problem: Problem, state_io: StateIO, *, reverse: bool
) -> tuple[StateIO, StateBuffers | None]:
    """The states for the scan, and in a tree the buffers that already hold the caller's results."""
    if problem.nodes is None:
        return state_io, None
    return join_tree(problem, passes.summarize(problem, reverse), state_io)


def _activated(tokens: Tokens, options: Options) -> Tokens:
    if tokens.a_log is None or tokens.variant.activates_gates:
        return tokens
    return tokens._replace(**activate_gates(tokens.gates, options.lower_bound)._asdict())
