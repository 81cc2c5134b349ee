"""Registers a `Definition` with torch.

`torch.library` gives a custom gradient only to an op that takes its tensors by position, returns no
None and writes to nothing. So the public op is a composite with the function's own signature, over
private ones: `_name_forward`, `_name_backward`, and `_name_in_pool` for a call with a pool.
Each has a twin, `_name_xla_…`, whose tag keeps `torch.compile` from putting it in a CUDA graph.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from q7x2_jax._core.declaration import Role
from q7x2_jax._core.segments import with_row_states
from torch_bridge._core import torch_internals as internals
from torch_bridge._core.compile_cache import note_call
from torch_bridge._core.definition import Definition, Job, static
from torch_bridge._core.dtensor import any_dtensor, call_on_shards
from torch_bridge._core.dtypes import autocast, spec, torch_dtype
from torch_bridge._core.execution import falls_back, is_real, route
from torch_bridge._core.gradient import register_gradient
from torch_bridge._masks import Padding

PRIVATE_OPS: dict[str, tuple[Definition, bool]] = {}
"""By a private op's name, its definition and whether it is the backward pass."""

_libraries: dict[str, torch.library.Library] = {}


def register(definition: Definition) -> Callable[..., Any]:
    """Registers the op, in place of any that this made under its name. Returns a caller for it."""
    namespace, name = definition.name.split("::")
    signature = definition.signature
    if previous := _libraries.pop(definition.name, None):
        internals.unregister(previous)
    library = _libraries[definition.name] = torch.library.Library(namespace, "FRAGMENT")
    stem = "_" + name.lstrip("_")  # Inductor writes it in a class, which would mangle "__name".
    usual = in_xla = _define_private(
        definition, library, stem, is_capturable=definition.has_kernels
    )
    if definition.has_kernels:
        in_xla = _define_private(definition, library, f"{stem}_xla", is_capturable=False)

    written = [signature.tensor_names[i] for i in definition.pools]
    schema = f"{name}({signature.public_arguments(written)}) -> {signature.returns}"
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    body = functools.partial(_call, definition, usual, in_xla)
    library.impl(name, body, "CompositeImplicitAutograd")
    return _caller(definition, getattr(getattr(torch.ops, namespace), name).default, body)


class _Private(NamedTuple):
    forward: Any
    eager: Any  # The `autograd.Function`.
    in_pool: Any


def _define_private(
    definition: Definition, library: torch.library.Library, stem: str, *, is_capturable: bool
) -> _Private:
    namespace, signature = library.ns, definition.signature
    tags, count = () if is_capturable else (torch.Tag.cudagraph_unsafe,), len(signature.tensors)

    def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
        name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        library.impl(name, run, "CompositeExplicitAutograd")
        PRIVATE_OPS[f"{namespace}::{name}"] = definition, run is run_backward
        torch.library.register_fake(f"{namespace}::{name}", fake, lib=library)
        return getattr(getattr(torch.ops, namespace), name).default

    def run_forward(*arguments: Any) -> list[Tensor]:
        tensors = arguments[:count]
        return route(Job(definition, static(arguments[count:])), tensors).run(tensors)

    def fake_forward(*arguments: Any) -> list[Tensor]:
        tensors = arguments[:count]
        results, _ = definition.results([spec(x) for x in tensors], static(arguments[count:]))
        like = next(x for x in tensors if x is not None)
        made = results[: len(results) - len(definition.updated_pools(tensors))]
        return [like.new_empty(x.shape, dtype=torch_dtype(x.dtype)) for x in made]

    def run_backward(cotangents: list[Any], wanted: list[bool], *arguments: Any) -> list[Tensor]:
        tensors = (*arguments[:count], *cotangents)
        job = Job(definition, static(arguments[count:]), tuple(wanted))
        return route(job, tensors).run(tensors)

    def fake_backward(cotangents: list[Any], wanted: list[bool], *arguments: Any) -> list[Tensor]:
        return [x.new_empty(x.shape) for x, want in zip(arguments, wanted, strict=False) if want]

    arguments = signature.private_arguments()
    forward = define(f"{stem}_forward({arguments}) -> Tensor[]", run_forward, fake_forward)
    eager = in_pool = None
    if definition.has_gradient:
        arguments = f"Tensor?[] _cotangents, bool[] _wanted, {arguments}"
        backward = define(f"{stem}_backward({arguments}) -> Tensor[]", run_backward, fake_backward)
        eager = register_gradient(definition, library, forward, backward)
    written = [signature.tensor_names[i] for i in definition.pools]
    if written:
        assert definition.declaration is not None
        made = len(definition.declaration.result_axes) - len(written)

        def unlisted(run: Callable[..., list[Tensor]]) -> Callable[..., Any]:
            """torch cannot compile an op that both writes to a tensor and returns a list."""
            return lambda *arguments: tuple(run(*arguments)) if made > 1 else run(*arguments)[0]

        arguments, results = signature.private_arguments(written), ", ".join(["Tensor"] * made)
        schema = f"{stem}_in_pool({arguments}) -> ({results})"
        in_pool = define(schema, unlisted(run_forward), unlisted(fake_forward))
    return _Private(forward, eager, in_pool)


def _call(
    definition: Definition, private: _Private, in_xla: _Private, /, *args: Any, **kwargs: Any
) -> Any:
    """The public op."""
    tensors, options = definition.signature.split(args, kwargs)
    if internals.any_autocast():
        tensors = [
            autocast(x) if role is Role.ACTIVATION and x is not None and not x.is_meta else x
            for role, x in zip(definition.roles, tensors, strict=True)
        ]
    given = [x for x in tensors if x is not None]
    if internals.any_tangent(given):
        raise NotImplementedError(f"{definition.name} has no forward-mode derivative")
    needs_gradient = torch.is_grad_enabled() and any([x.requires_grad for x in given])
    pools = [tensors[i] for i in definition.updated_pools(tensors)]
    if pools and needs_gradient:
        raise NotImplementedError(
            f"{definition.name} has no gradient with state_indices: call it under torch.no_grad()"
        )

    at = definition.segments_position
    if at is not None and tensors[at] is not None and not any_dtensor(given):
        on_offsets = functools.partial(_call, definition, private, in_xla)
        return _call_on_segments(definition, on_offsets, tensors, options)

    real = is_real(given)
    if real:
        run, tree = route(Job(definition, static(options)), tensors, needs_gradient)
    elif any_dtensor(given):
        on_shards = functools.partial(_call, definition, private, in_xla)
        return call_on_shards(definition, on_shards, tensors, options)
    else:
        devices = [x if x is None else x.device for x in tensors]
        device = definition.signature.common_place("device", devices)
        specs = [spec(x) for x in tensors]
        described, tree = definition.results(specs, static(options))
        note_call((definition.name, specs, options), (described, tree))
        if internals.is_being_compiled() and falls_back(
            Job(definition, static(options)), tensors, device
        ):
            private = in_xla
    if real and not needs_gradient:
        results = run(tensors)  # A second trip through the dispatcher would double a decode's cost.
    elif real:
        results = private.eager.apply(run, options, *tensors)
    elif pools:
        results = private.in_pool(*tensors, *options)
        results = [results] if isinstance(results, Tensor) else results
    else:
        results = private.forward(*tensors, *options)
    if pools:
        torch.autograd.graph.increment_version(pools)
        results = [*results, *pools]
    results = tree.unflatten(results)
    # To pass a tuple on as `Any`, the dispatcher would fix its tensors' symbolic sizes.
    is_open = definition.signature.returns == "Any" and isinstance(results, tuple)
    return list(results) if is_open else results


def _call_on_segments(
    definition: Definition, call: Callable[..., Any], tensors: list[Any], options: list[Any]
) -> Any:
    """Turns segment ids into offsets in torch, since the direct path runs only kernels."""
    roles = definition.roles
    definition.signature.common_place("device", [x if x is None else x.device for x in tensors])
    definition.results([spec(x) for x in tensors], static(options))  # It raises on bad input.
    padding = Padding.of_segments(tensors[roles.index(Role.IDS)], tensors[0])
    replaced = {Role.IDS: None, Role.OFFSETS: padding.offsets}
    tensors = [
        padding.clear(x) if role in (Role.ACTIVATION, Role.TOKENS) else replaced.get(role, x)
        for role, x in zip(roles, tensors, strict=True)
    ]
    out, *rest = definition.signature.call(
        functools.partial(with_row_states, torch, call), tensors, options
    )
    return padding.clear(out), *rest


def _caller(definition: Definition, op: Any, body: Callable[..., Any]) -> Callable[..., Any]:
    """A plain function over the op, with the JAX function's signature and documentation."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            results = op(*args, **kwargs)
        elif definition.signature.is_plain_call(args, kwargs) and not internals.is_watched():
            results = body(*args, **kwargs)  # The dispatcher would only hand the call on.
        else:
            try:
                results = op(*args, **kwargs)
            except RuntimeError:
                definition.signature.check_types(args, kwargs)  # The dispatcher has no TypeError.
                raise
        return tuple(results) if isinstance(results, list) else results

    function, python = definition.function, definition.signature.python
    call.__name__ = call.__qualname__ = function.__name__
    call.__doc__ = function.__doc__
    tensors = {
        p.name: Tensor | None if p.type.endswith("?") else Tensor
        for p in definition.signature.tensors
    }
    call.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            p.replace(annotation=tensors.get(p.name, p.annotation))
            for p in python.parameters.values()
        ]
    )
    return call
