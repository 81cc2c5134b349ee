"""Binds an op's forward and backward pass as two JAX primitives.

An op stays one equation until it is lowered. Only then is the device known, so that is where an
implementation is chosen; and whoever reads a jaxpr sees the op by name, once.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pallas_kernels.runtime.card import H100, Card
from q7x2_jax._core import sharding as _sharding
from q7x2_jax._core.checks import Spec
from q7x2_jax._core.declaration import DECLARATIONS, POOL_ROLES, Role
from q7x2_jax._core.dispatch import Passes, choose, narrow_choice, target_card
from q7x2_jax._core.jax_internals import apply_primitive, is_donated, is_exported
from q7x2_jax._core.layout import Layout
from q7x2_jax._core.refusals import (
    PAST_ANY_POOL,
    nan_where,
    refused_by_lengths,
    refused_by_offsets,
    refused_by_parents,
)

_REFUSERS = {Role.OFFSETS: refused_by_offsets, Role.LENGTHS: refused_by_lengths}


@dataclass(frozen=True)
class Call:
    """The static part of a call, which is each primitive's only parameter."""

    op: "Op"
    implementation: str | None
    options: tuple[tuple[str, Any], ...]
    present: tuple[bool, ...] = ()  # Which of the arguments are not None.
    mapped: int = 0  # Leading axes that `vmap` has put before the batch axis.

    def __repr__(self) -> str:
        return " ".join(f"{k}={v}" for k, v in (("on", self.implementation), *self.options))


class Op:
    """The primitives behind a declared op.

    Their arrays have the op's axes, in lower case and with three changes: all heads are `h`, states
    are `b n ...` for the n sequences of each row, and offsets are `b offsets`. The batch axis `b`
    comes first in all that have it, and `...` is any number of axes. An array may lack last axes.

    Args:
        function: The declared op.
        inputs: The names of the arrays in the order in which the implementations take them, between
            spaces. Any may be None, and those that have a gradient come first. With slots among
            them, the state is a pool and there is no gradient.
        specs: Takes the inputs and options, and gives each output's `Spec`, or None.
        implementations: By name; `"xla"` is among them, and serves any empty call. For an input
            without a batch axis, a backward pass returns a gradient for each row.
        separable: The axes, besides the batch, along which devices can each take a part. A part is
            a call of its own, with the same options.
        axes: For inputs that the function reshapes, or does not have.
        outputs: The axes of each output, if the function reshapes them.
        suffix: Tells apart the primitives of one op.
        has_gradient: If not, its callers see to that.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: str,
        *,
        specs: Callable[..., Sequence[Spec | None]],
        implementations: Mapping[str, Passes],
        separable: str = "",
        axes: Mapping[str, str] | None = None,
        outputs: Sequence[str] | None = None,
        suffix: str = "",
        has_gradient: bool = True,
    ) -> None:
        self.declaration = declaration = DECLARATIONS[function.__name__]
        self.name, self.input_names = declaration.name + suffix, inputs.split()
        self.specs, self.implementations = specs, implementations
        operands = [declaration.operands.get(name) for name in self.input_names]
        self.roles = [x and x.role for x in operands]
        has_pool = Role.SLOTS in self.roles
        self.inputs = tuple(
            (axes or {}).get(name) or _own_axes(x.axes, x.role, has_pool)  # type: ignore[union-attr]
            for name, x in zip(self.input_names, operands, strict=True)
        )
        if outputs is None:
            outputs = [_own_axes(x, Role.TOKENS, has_pool) for x in declaration.result_axes]
            if Role.STATE in self.roles:
                outputs[-1] = self.inputs[self.roles.index(Role.STATE)]
        self.outputs = tuple(outputs)
        has_gradient = has_gradient and not has_pool
        self.differentiable = has_gradient * sum(x.has_gradient for x in self.roles if x)
        # Rows that write to one pool have to be on one device.
        self.separable = {*separable.split(), *["b", "mapped"] * all(map(_is_batched, outputs))}
        self.forward = Pass(self, backward=False)
        self.backward = Pass(self, backward=True)

    def __call__(self, *inputs: Any, implementation: str | None, **options: Any) -> tuple[Any, ...]:
        return _apply(Call(self, implementation, tuple(options.items())), *inputs)

    def screen(self, inputs: Sequence[Any]) -> tuple[list[Any], Array | None]:
        """Replaces refused indices by harmless ones, and returns which rows had them.

        The `"xla"` version runs on those, and the rows become NaN. A kernel does this itself.
        """
        screened, refused = list(inputs), None
        for index, (role, x) in enumerate(zip(self.roles, inputs, strict=True)):
            if x is not None and role in _REFUSERS:
                refused = _REFUSERS[role](x, inputs[0].shape[1])
                screened[index] = jnp.where(refused[:, None], jnp.zeros_like(x), x)
            elif x is not None and role is Role.PARENTS:
                refused, at = refused | refused_by_parents(x), self.roles.index(Role.OFFSETS)
                screened[at] = jnp.where(refused[:, None], 0, inputs[at])
                screened[index] = jnp.where(refused[:, None], -1, x)
            elif x is not None and role is Role.STARTS and refused is not None:
                screened[index] = jnp.where(refused[:, None], PAST_ANY_POOL, x)
        return screened, refused


class Pass(Primitive):
    """An op's forward or backward pass. The second also takes the outputs' cotangents."""

    multiple_results = True

    def __init__(self, op: Op, *, backward: bool) -> None:
        super().__init__(f"q7x2_{op.name}{'_backward' * backward}")
        self.op, self.is_backward = op, backward
        self.axes = op.inputs + op.outputs * backward
        self.def_impl(partial(apply_primitive, self))
        self.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[self] = self._batch
        ad.primitive_jvps[self] = self._refuse_derivative
        for platform in ("cpu", "cuda", "rocm", None):
            mlir.register_lowering(self, partial(self._lower, platform), platform=platform)

    def run(self, call: Call, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """Binds the primitive, with None among the arguments and results."""
        present = tuple(x is not None for x in arguments)
        call = replace(call, present=present)
        results = self.bind(*_given(arguments), call=call)
        return spread(results, (x is not None for x in self._specs(call, arguments)))

    def expand(
        self, *operands: Array, call: Call, card: Card | None, spare: Sequence[bool | None] = ()
    ) -> list[Array]:
        """What the primitive computes on `card`, or off an NVIDIA GPU if that is None."""
        op, options = self.op, dict(call.options)
        arguments: Sequence[Any] = spread(operands, call.present)
        leading = self._leading(call, arguments)
        arguments = self._over_batched(
            lambda x: x.reshape(math.prod(leading), *x.shape[len(leading) :]), arguments
        )
        inputs = arguments[: len(op.inputs)]
        name = choose(op.name, op.implementations, call.implementation, card, inputs, options)
        if any(x is not None and _is_void(x, a) for x, a in zip(arguments, self.axes, strict=True)):
            name = "xla"  # There is nothing to launch a kernel on.
        refused = None
        if name == "xla":
            screened, refused = op.screen(inputs)
            arguments = [*screened, *arguments[len(inputs) :]]
        else:
            options["card"] = card or H100
        passes = op.implementations[name]
        if self.is_backward:
            results = (passes.backward or partial(_differentiate_rows, op))(*arguments, **options)
        else:
            if passes.recycles and spare:
                options["spare"] = tuple(
                    bool(spare[op.input_names.index(x)]) for x in passes.recycles
                )
            results = passes.forward(*arguments, **options)

        def by_row(x: Array) -> Array:
            return (x if refused is None else nan_where(refused, x)).reshape(*leading, *x.shape[1:])

        return [
            by_row(x) if self.is_backward or _is_batched(op.outputs[i]) else x
            for i, x in enumerate(results)
            if x is not None
        ]

    def _specs(self, call: Call, arguments: Sequence[Any]) -> Sequence[Spec | None]:
        op = self.op
        if not self.is_backward:
            return op.specs(*arguments, **dict(call.options))
        rows = self._leading(call, arguments)[-1]
        return [
            None
            if x is None
            else Spec(x.shape, x.dtype)
            if _is_batched(axes)
            else Spec((rows, *x.shape), jnp.float32)
            for x, axes in zip(arguments[: op.differentiable], op.inputs, strict=False)
        ]

    def _leading(self, call: Call, arguments: Sequence[Any]) -> tuple[int, ...]:
        """The mapped axes and the batch axis."""
        pairs = zip(arguments, self.axes, strict=True)
        return next(x for x, axes in pairs if x is not None and _is_batched(axes)).shape[
            : call.mapped + 1
        ]

    def _over_batched(self, function: Callable[[Any], Any], arguments: Sequence[Any]) -> list[Any]:
        return [
            function(x) if x is not None and _is_batched(axes) else x
            for x, axes in zip(arguments, self.axes, strict=True)
        ]

    def _results(self, call: Call, operands: Sequence[Any]) -> tuple[list[Spec], Layout]:
        """The results' specs, mapped axes included, and how the call can be cut across devices."""
        arguments = spread(operands, call.present)
        mapped = self._leading(call, arguments)[:-1]
        single = self._over_batched(lambda x: Spec(x.shape[call.mapped :], x.dtype), arguments)
        found = self._specs(replace(call, mapped=0), single)
        specs = [Spec((*mapped, *x.shape), x.dtype) for x in _given(found)]
        made = self.op.outputs
        if self.is_backward:
            made = tuple(axes if _is_batched(axes) else f"b {axes}" for axes in self.op.inputs)

        def names(axes: Sequence[str], arrays: Sequence[Any]) -> list[list[str]]:
            return [
                [f"mapped#{i}" for i in range(call.mapped * _is_batched(own))] + own.split()
                for own, x in zip(axes, arrays, strict=False)
                if x is not None
            ]

        shapes = [x.shape for x in (*operands, *specs)]
        axes = names(self.axes, arguments), names(made, found)
        return specs, Layout.of(*axes, shapes, self.op.separable)

    def _abstract_eval(self, *operands: Any, call: Call) -> list[Any]:
        specs, layout = self._results(call, operands)
        _sharding.check_explicit_cuts(self.op.name, layout, operands)
        return _sharding.result_types(layout, operands, specs)

    def _batch(
        self, operands: Sequence[Array], dims: Sequence[int | None], *, call: Call
    ) -> tuple[Sequence[Array], list[int]]:
        pairs = list(zip(operands, dims, strict=True))
        size = next(x.shape[dim] for x, dim in pairs if dim is not None)
        moved = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs]
        batched = [_is_batched(a) for a, here in zip(self.axes, call.present, strict=True) if here]
        triples = list(zip(moved, dims, batched, strict=True))
        shared = any(dim is not None and not has_rows for _, dim, has_rows in triples)
        if shared or not all(map(_is_batched, self.op.outputs)):
            # Rows share the parameters and the pool, so examples that have their own take turns.
            results = lax.map(
                lambda i: self.bind(
                    *(x if dim is None else x[i] for x, dim, _ in triples), call=call
                ),
                jnp.arange(size),
            )
        else:
            results = self.bind(
                *(
                    jnp.broadcast_to(x, (size, *x.shape)) if dim is None and has_rows else x
                    for x, dim, has_rows in triples
                ),
                call=replace(call, mapped=call.mapped + 1),
            )
        return results, [0] * len(results)

    def _lower(self, platform: str | None, context: Any, *operands: Any, call: Call) -> Any:
        wanted = narrow_choice(self.op.name, call.implementation, platform, is_exported(context))
        call = replace(call, implementation=wanted)
        spare = spread((is_donated(context, x) for x in operands), call.present)
        card = target_card() if platform == "cuda" else None
        _, layout = self._results(call, context.avals_in)

        def compute(*parts: Array) -> list[Array]:
            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                return self.expand(*parts, call=call, card=card, spare=spare)

        return _sharding.lower(context, operands, layout, compute, partial(self.bind, call=call))

    def _refuse_derivative(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(
            f"{self.op.name} has first derivatives in reverse mode only. For anything else, use "
            f"q7x2_jax.reference.{self.op.declaration.name}."
        )


def _own_axes(axes: Sequence[str], role: Role, has_pool: bool) -> str:
    if role in (*POOL_ROLES, Role.ACCEPTED, Role.PARENTS):
        return "b n depth"
    if role in (Role.OFFSETS, Role.MASK):
        return "b offsets" if role is Role.OFFSETS else "b t"
    names = ["h" if x in ("Hk", "Hv") else "b ..." if x[0] == "*" else x.lower() for x in axes]
    if role is Role.STATE:
        names[0] = "p" if has_pool else "b n"
    return " ".join(names)


def _is_batched(axes: str) -> bool:
    return axes.split()[0] == "b"


def _is_void(x: Array, axes: str) -> bool:
    """Whether an argument is empty, or holds offsets that describe no sequence."""
    return x.size == 0 or (axes == "b offsets" and x.shape[1] == 1)


def _differentiate_rows(op: Op, *arguments: Any, **options: Any) -> tuple[Any, ...]:
    """The backward pass of the `"xla"` version by autodiff, with parameters' gradients by row."""
    batched = [_is_batched(axes) for axes in op.backward.axes]
    forward, count = op.implementations["xla"].forward, op.differentiable

    def one_row(*row: Any) -> tuple[Any, ...]:
        row = tuple(
            x if x is None else x[None] if has_rows else x.astype(jnp.float32)
            for x, has_rows in zip(row, batched, strict=True)
        )
        rest, cotangents = row[count : len(op.inputs)], row[len(op.inputs) :]
        _, pull_back = jax.vjp(lambda *xs: tuple(forward(*xs, *rest, **options)), *row[:count])
        pairs = zip(pull_back(cotangents), batched, strict=False)
        return tuple(dx[0] if dx is not None and has_rows else dx for dx, has_rows in pairs)

    return jax.vmap(one_row, [0 if has_rows else None for has_rows in batched])(*arguments)


def _given(values: Iterable[Any]) -> list[Any]:
    return [x for x in values if x is not None]


def spread(values: Iterable[Any], present: Iterable[bool]) -> tuple[Any, ...]:
    """The values in the places that are present, with None in the others."""
    supply = iter(values)
    return tuple(next(supply) if here else None for here in present)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(call: Call, *inputs: Any) -> tuple[Any, ...]:
    return call.op.forward.run(call, inputs)


def _forward_rule(call: Call, *inputs: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    return call.op.forward.run(call, inputs), inputs


def _backward_rule(
    call: Call, inputs: tuple[Any, ...], cotangents: tuple[Any, ...]
) -> tuple[Any, ...]:
    op = call.op
    if not op.differentiable:
        raise NotImplementedError(f"{op.name} has no gradient")
    gradients = [
        _sharding.sharded_like(
            dx if dx is None or _is_batched(axes) else dx.sum(0).astype(x.dtype), x
        )
        for dx, x, axes in zip(
            op.backward.run(call, inputs + cotangents), inputs, op.inputs, strict=False
        )
    ]
    return (*gradients, *[None] * (len(inputs) - len(gradients)))


_differentiable.defvjp(_forward_rule, _backward_rule)


@partial(jax.jit, static_argnums=0, inline=True)
def _apply(call: Call, *inputs: Any) -> tuple[Any, ...]:
    return _differentiable(call, *_sharding.vary_alike(*inputs))
