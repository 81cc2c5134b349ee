"""A few rows times several matrices. XLA's own kernels for that take several times as long."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jaxtyping import Array, Float

from pallas_kernels import row_products as triton
from q7x2_jax._core.checks import Sizes, Spec
from q7x2_jax._core.cost.work import Use, Work, matmul, nbytes, product_unit, size
from q7x2_jax._core.declaration import Role, declare
from q7x2_jax._core.dispatch import Implementation, Passes
from q7x2_jax._core.primitive import Op

_NAMES = [f"w{i}" for i in range(6)]
_LARGE = 2**23  # Elements of a single matrix, beyond which XLA's tuned kernels read it as fast.
_Result = Float[Array, "B T _"] | None


def _specs(x: Any, *weights: Any, transposed: bool) -> tuple[Spec | None, ...]:
    shapes = (w if w is None else (*x.shape[:2], w.shape[not transposed]) for w in weights)
    return tuple(None if shape is None else Spec(shape, x.dtype) for shape in shapes)


def _results(sizes: Sizes, call: Any) -> tuple[Spec | None, ...]:
    return _specs(call.x, *(getattr(call, name) for name in _NAMES), transposed=True)


def _cost(use: Use) -> Work:
    x, moved = use.arrays["x"], nbytes(*use.arrays.values(), *use.results)
    results = sum(size(y) for y in use.results if y is not None)
    return matmul(results, x.shape[-1], moved, product_unit(x.dtype, tf32=False))


@declare(_results, {Role.ACTIVATION: "x"}, cost=_cost, has_gradient=False, is_private=True)
def row_products(
    x: Float[Array, "B T D"],
    w0: Float[Array, "N0 D"],
    w1: Float[Array, "N1 D"] | None = None,
    w2: Float[Array, "N2 D"] | None = None,
    w3: Float[Array, "N3 D"] | None = None,
    w4: Float[Array, "N4 D"] | None = None,
    w5: Float[Array, "N5 D"] | None = None,
    *,
    implementation: Implementation | None = None,
) -> tuple[_Result, _Result, _Result, _Result, _Result, _Result]:
    """`x @ w.T` for each of torch's weights, with no gradient. Private."""
    return _OPS[True](x, w0, w1, w2, w3, w4, w5, implementation=implementation, transposed=True)


def _in_xla(x: Array, *weights: Any, transposed: bool) -> list[Any]:
    return [w if w is None else x @ (w.T if transposed else w).astype(x.dtype) for w in weights]


_OPS = {
    transposed: Op(
        row_products,
        " ".join(["x", *_NAMES]),
        specs=_specs,
        implementations={"xla": Passes(_in_xla), "triton": Passes(triton.forward)},
        separable=" ".join(["d", *_NAMES]),
        axes={x: f"{x} d" if transposed else f"d {x}" for x in _NAMES},
        outputs=[f"b t {x}" for x in _NAMES],
        suffix="_transposed" * transposed,
        has_gradient=False,
    )
    for transposed in (False, True)
}


def are_few_rows(x: Any, depth: int, weights: Sequence[Array], transposed: bool) -> bool:
    """Whether `multiply_rows` is the faster. On a mesh, XLA knows best how to cut the products."""
    if len(weights) == 1 and size(weights[0]) > _LARGE and not transposed:
        return False
    meshes, elements = (jax.sharding.get_abstract_mesh(), jax.typeof(x).sharding.mesh), size(x)
    # Beyond 64 rows the arithmetic counts, and only small matrices gain from the saved launches.
    most = 1 if transposed or x.dtype == "float32" else 64 if depth > 2048 else 128
    are_few = isinstance(elements, int) and 0 < elements <= most * depth
    return are_few and all(mesh.empty for mesh in meshes)


@partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def multiply_rows(
    x: Float[Array, "1 T D"], weights: Sequence[Array], transposed: bool, implementation: Any
) -> list[Array]:
    """`x @ w` for up to six matrices, which are `[N, D]` if `transposed`."""
    given = [*weights, *[None] * (len(_NAMES) - len(weights))]
    results = _OPS[transposed](x, *given, implementation=implementation, transposed=transposed)
    return list(results[: len(weights)])


@multiply_rows.defjvp
def _(transposed: bool, implementation: Any, primals: Any, tangents: Any) -> Any:
    return jax.jvp(lambda x, ws: _in_xla(x, *ws, transposed=transposed), primals, tangents)
