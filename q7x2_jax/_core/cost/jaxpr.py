"""The JAX front end: records a function's jaxpr as a program."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from q7x2_jax._core.cost import lax as _lax
from q7x2_jax._core.cost import profile_file as _profile_file
from q7x2_jax._core.cost.attention import attention_as_one_op
from q7x2_jax._core.cost.profile import Profile
from q7x2_jax._core.cost.program import Fusion, Mark, Marker, Program, Task, Value
from q7x2_jax._core.cost.report import Report
from q7x2_jax._core.cost.schedule import schedule
from q7x2_jax._core.cost.work import Use, Work, nbytes, size
from q7x2_jax._core.declaration import DECLARATIONS
from q7x2_jax._core.primitive import Pass, spread

_MARKERS = {f"q7x2_{name}": name for name in Mark}
_NAMES = {"dot_general": "matmul", "ragged_dot_general": "ragged_matmul"}
_NAMES |= {"conv_general_dilated": "convolution", "convert_element_type": "cast", "add_any": "add"}
_CALLS = {"jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint", "shard_map"}
_CALLS |= {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "custom_partitioning"}
_MOST_TURNS = 256  # Of all the loops around an op, for each turn to get events of its own.


def estimate(
    fn: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    device: str | os.PathLike[str] = "H100",
) -> Report:
    """What `jax.jit(fn)(*args, **kwargs)` would cost on a GPU. Nothing is compiled or run.

    Args:
        fn: Any function that JAX can trace.
        args: Pytrees of arrays or `jax.ShapeDtypeStruct`s. Other leaves are passed as they are.
        kwargs: The same, by name.
        device: `"H100"`, `"H200"`, `"A100"`, or the path of a profile file.

    Raises:
        ValueError: For an unknown device, a bad profile file or a misused marker.

    Example:
        >>> import jax, jax.numpy as jnp, q7x2_jax
        >>> x = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
        >>> report = q7x2_jax.cost.estimate(lambda x, w: jnp.tanh(x @ w), x, x, device="A100")
        >>> [(event.name, event.bytes >> 20) for event in report.events]
        [('matmul', 96), ('tanh', 64)]
    """
    profile = _profile_file.load(device)
    return schedule(trace(fn, args, kwargs or {}, profile), profile)


def trace(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], profile: Profile
) -> Program:
    """The function's program. The profile only picks the costliest branch of a `cond`."""
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    leaves, tree = jax.tree.flatten((tuple(args), dict(kwargs)))
    kinds = jax.Array, np.ndarray, jax.ShapeDtypeStruct
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, kinds)}

    def of_arrays(traced: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, [traced.get(i, x) for i, x in enumerate(leaves)])
        results = fn(*args, **kwargs)
        return [x for x in jax.tree.leaves(results) if isinstance(x, jax.Array)]

    with attention_as_one_op():
        jaxpr = jax.make_jaxpr(of_arrays)(arrays)
    reader = _Reader(Program(), profile)
    results = reader.jaxpr(jaxpr, [reader.value(x) for x in jaxpr.in_avals], _Place())
    reader.program.results = {x.buffer for x in results}
    return reader.program


class _Place(NamedTuple):
    """What surrounds an equation."""

    scope: int = 0
    turns: int = 1  # Of the loops that are written out.
    repeats: int = 1  # Of those that are not.
    is_first_turn: bool = True
    backward: bool = False


class _Reader:
    """Adds a jaxpr's equations to a program, with a `Value` for each variable."""

    def __init__(self, program: Program, profile: Profile) -> None:
        self.program, self.profile = program, profile
        self.row_gradients: set[int] = set()  # The buffers of parameters' gradients by row.

    def value(self, aval: Any) -> Value:
        return self.program.value(nbytes(aval))

    def jaxpr(self, jaxpr: Any, inputs: Sequence[Value], place: _Place) -> list[Value]:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = {var: self.value(var.aval) for var in jaxpr.constvars}
        values.update(zip(jaxpr.invars, inputs, strict=True))

        def read(variables: Sequence[Any]) -> list[Value]:
            return [
                self.program.value(0) if isinstance(x, Literal) else values[x] for x in variables
            ]

        for eqn in jaxpr.eqns:
            is_backward = "transpose(" in str(eqn.source_info.name_stack)
            here = place._replace(backward=True) if is_backward else place
            values.update(zip(eqn.outvars, self.eqn(eqn, read(eqn.invars), here), strict=True))
        return read(jaxpr.outvars)

    def eqn(self, eqn: Any, inputs: list[Value], place: _Place) -> Sequence[Value]:
        name, params = eqn.primitive.name, eqn.params
        if name in _MARKERS:
            return self.marker(_MARKERS[name], params, inputs, place)
        if isinstance(eqn.primitive, Pass):
            op = eqn.primitive.op
            return self.own_op(op.declaration.name, op.input_names, eqn, inputs, place)
        if name in _CALLS:
            body = next(params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params)
            body = getattr(body, "jaxpr", body)
            if name == "custom_jvp_call" and (own := body.debug_info.func_name) in DECLARATIONS:
                # An op in plain JAX has no primitive, and is known by its derivative's name.
                return self.own_op(own, list(DECLARATIONS[own].operands), eqn, inputs, place)
            if name == "shard_map":
                self.program.notes.add("A shard_map is charged for one of its devices.")
                inputs = self.views(inputs, body.invars)
            return self.jaxpr(body, inputs, place)
        control_flow = {"scan": self.scan, "while": self.while_loop, "cond": self.cond}
        if name in control_flow:
            return control_flow[name](eqn, inputs, place)
        if name == "optimization_barrier":
            return inputs
        if name in _lax.VIEWS or self.is_no_op(eqn, inputs):
            return self.views(inputs * (len(eqn.outvars) // len(inputs)), eqn.outvars)
        if name in _lax.FREE:
            return [self.program.value(0) for _ in eqn.outvars]
        if name in _lax.SELECTIONS:
            inputs = [*self.views(inputs[:1], eqn.outvars), *inputs[1:]]
        work = _lax.work_of(eqn, [x.bytes for x in inputs])
        return self.task(_NAMES.get(name, name), eqn, inputs, work, _lax.fusion_of(eqn), place)

    def is_no_op(self, eqn: Any, inputs: list[Value]) -> bool:
        """Whether a cast or a sum is free, being trivial or a part of the op before it."""
        name = eqn.primitive.name
        if name not in ("convert_element_type", "reduce_sum"):
            return False
        (x,), (y,) = eqn.invars, eqn.outvars
        is_same = (size(x.aval), x.aval.dtype) == (size(y.aval), y.aval.dtype)
        return is_same or isinstance(x, Literal) or inputs[0].buffer in self.row_gradients

    def views(self, sources: Sequence[Value], variables: Sequence[Any]) -> list[Value]:
        pairs = zip(sources, variables, strict=True)
        return [x._replace(bytes=min(x.bytes, nbytes(var.aval))) for x, var in pairs]

    def task(
        self,
        name: str,
        eqn: Any,
        inputs: Sequence[Value],
        work: Work | None,
        fusion: Fusion,
        place: _Place,
    ) -> tuple[Value, ...]:
        outputs = tuple(self.value(x.aval) for x in eqn.outvars)
        if work is None:
            self.program.unknown.add(name)
            work = Work("elementwise", 0, sum(x.bytes for x in (*inputs, *outputs)))
        where = place.scope, place.repeats, place.backward
        task = Task(name, tuple(inputs), outputs, work, fusion, *where, bool(eqn.effects))
        self.program.nodes.append(task)
        return outputs

    def marker(self, name: Mark, params: Any, inputs: list[Value], place: _Place) -> list[Value]:
        differentiated = params.get("differentiated", False) or place.backward
        is_repeated = name in (Mark.BEGIN, Mark.END) and not place.is_first_turn
        if is_repeated or (name == Mark.BIND and place.backward):
            name = Mark.PASS
        result = self.program.value(0) if name == Mark.RECORD else self.program.alias(inputs[0])
        self.program.nodes.append(
            Marker(name, tuple(inputs), (result,), params["number"], differentiated, place.repeats)
        )
        return [result]

    def own_op(
        self, name: str, names: Sequence[str], eqn: Any, inputs: list[Value], place: _Place
    ) -> Sequence[Value]:
        call, cost = eqn.params.get("call"), DECLARATIONS[name].cost
        operands, results = [x.aval for x in eqn.invars], [x.aval for x in eqn.outvars]
        backward = call is not None and eqn.primitive.is_backward
        arguments = operands if call is None else spread(operands, call.present)
        use = Use(
            dict(zip(names, arguments, strict=False)),
            [x for x in arguments[len(names) :] if x is not None],
            operands[: len(results)] if backward else results,
            {} if call is None else dict(call.options),
        )
        name += "_backward" * backward
        outputs = self.task(name, eqn, inputs, cost and cost(use), Fusion.NEVER, place)
        if backward:  # A parameter's gradient comes by row, and its sum counts as part of the op.
            triples = zip(outputs, results, operands, strict=False)
            self.row_gradients.update(out.buffer for out, dx, x in triples if dx.ndim > x.ndim)
        return outputs

    def join(self, parts: Sequence[Value], aval: Any) -> Value:
        """A value that is ready when all its parts are, at no cost."""
        whole = self.value(aval)
        self.program.nodes.append(Task("join", tuple(parts), (whole,), None))
        return whole

    def inside(self, place: _Place, **changes: Any) -> _Place:
        """The place of a body, whose ops fuse with none outside it."""
        return place._replace(scope=next(self.program.numbers), **changes)

    def scan(self, eqn: Any, inputs: list[Value], place: _Place) -> list[Value]:
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        body = getattr(body, "jaxpr", body)

        def unstacked(outer: Any, inner: Any) -> int:
            pairs = zip(outer, inner, strict=True)
            return sum(getattr(x.aval, "ndim", 0) == getattr(y.aval, "ndim", 0) for x, y in pairs)

        carried, fixed = unstacked(eqn.outvars, body.outvars), unstacked(eqn.invars, body.invars)
        constants, carry = inputs[: fixed - carried], inputs[fixed - carried : fixed]
        slices = self.views(inputs[fixed:], body.invars[fixed:])
        turns, repeats = length, place.repeats
        if place.turns * length > _MOST_TURNS:
            turns, repeats = 1, repeats * length
            self.program.notes.add(f"In a scan of {length:,} turns, an event stands for them all.")
        stacked = []
        for turn in range(turns):
            first = place.is_first_turn and turn == 0
            here = self.inside(
                place, turns=place.turns * turns, repeats=repeats, is_first_turn=first
            )
            if turn == 0:  # Every turn moves a whole carry, even if the first is 0.
                pairs = zip(carry, body.invars[fixed - carried :], strict=False)
                carry = [x._replace(bytes=nbytes(v.aval), whole=nbytes(v.aval)) for x, v in pairs]
            results = self.jaxpr(body, [*constants, *carry, *slices], here)
            carry = results[:carried]
            stacked.append(results)
        ys = list(enumerate(eqn.outvars))[carried:]
        return [*carry, *(self.join([x[i] for x in stacked], var.aval) for i, var in ys)]

    def while_loop(self, eqn: Any, inputs: list[Value], place: _Place) -> list[Value]:
        self.program.notes.add("A while loop is charged for one turn, since its length is data.")
        body = eqn.params["body_jaxpr"]
        return self.jaxpr(body, inputs[eqn.params["cond_nconsts"] :], self.inside(place))

    def cond(self, eqn: Any, inputs: list[Value], place: _Place) -> list[Value]:
        def cost(branch: Any) -> float:
            scratch = replace(self.program, nodes=[], unknown=set(), notes=set())
            _Reader(scratch, self.profile).jaxpr(branch, inputs[1:], place)
            tasks = [x for x in scratch.nodes if isinstance(x, Task)]
            return sum(x.repeats * self.profile.microseconds(x.work) for x in tasks if x.work)

        self.program.notes.add("A cond is charged for its costliest branch.")
        results = self.jaxpr(max(eqn.params["branches"], key=cost), inputs[1:], self.inside(place))
        pairs = zip(results, eqn.outvars, strict=True)
        return [self.join([x, inputs[0]], var.aval) for x, var in pairs]
