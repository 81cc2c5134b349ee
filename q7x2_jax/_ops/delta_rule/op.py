"""The rule's primitives. Their implementations take the arrays by name, as `Arguments`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax import Array

from pallas_kernels.common.slots import SlotIndices
from pallas_kernels.delta_rule.common.arguments import Arguments, Options, Tokens
from q7x2_jax._core.checks import Spec
from q7x2_jax._core.dispatch import Passes, width_obstacle
from q7x2_jax._core.pool_checks import NAMES, by_name
from q7x2_jax._core.primitive import Op

INPUTS = "q k v g beta a_log dt_bias initial_state cu_seqlens"


def _specs(call: Arguments, options: Options) -> list[Spec | None]:
    final, v = call.final(options), call.tokens.v
    return [Spec(v.shape, v.dtype), Spec(final.shape, final.dtype) if options.final_state else None]


class RuleOp:
    """An `Op` whose functions take `Arguments` and `Options`, and in reverse the cotangents too.

    A backward pass returns its gradients as `Arguments`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: str,
        implementations: Mapping[str, Passes],
        specs: Callable[[Arguments, Options], Sequence[Spec | None]] = _specs,
        **settings: Any,
    ) -> None:
        self._names, adapt = inputs.split(), self._adapt
        adapted = {
            name: Passes(
                adapt(x.forward), x.backward and adapt(x.backward), adapt(x.obstacle), x.recycles
            )
            for name, x in implementations.items()
        }
        settings |= {"specs": adapt(specs), "implementations": adapted, "separable": "h"}
        self._op = Op(function, inputs, **settings)

    def __call__(self, call: Arguments, **options: Any) -> tuple[Any, ...]:
        return self._op(*self._in_order(call), **options)

    def _in_order(self, call: Arguments) -> list[Array | None]:
        arrays = call.tokens._asdict() | {"initial_state": call.state, "cu_seqlens": call.offsets}
        arrays |= by_name(call.indices) | {"parents": call.parents}
        return [arrays.get(name) for name in self._names]

    def _adapt(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*operands: Array | None, **options: Any) -> Any:
            arrays = dict(zip(self._names, operands, strict=False))
            tokens = Tokens._make(map(arrays.get, Tokens._fields))
            indices = SlotIndices._make(map(arrays.get, NAMES)) if NAMES[0] in arrays else None
            state, parents = arrays.get("initial_state"), arrays.get("parents")
            call = Arguments(tokens, state, arrays["cu_seqlens"], indices, parents)
            result = function(call, Options(**options), *operands[len(arrays) :])
            return self._in_order(result) if isinstance(result, Arguments) else result

        return run


def xla_obstacle(call: Arguments, options: Options) -> str | None:
    reason = "the order of its sums changes with the shapes, so it cannot be batch_invariant"
    return reason if options.invariant else None


def triton_obstacle(call: Arguments, options: Options, largest_key: int = 256) -> str | None:
    return width_obstacle("keys", call.tokens.k.shape[3], largest_key)


def mosaic_obstacle(call: Arguments, options: Options) -> str | None:
    k, v, variant = call.tokens.k, call.tokens.v, call.tokens.variant
    if variant.has_mosaic_kernels(k, v):
        return None
    return (
        f"the kernels take 16-bit heads with K in {list(variant.mosaic_keys)} and V in "
        f"{list(variant.mosaic_values)}, got {k.dtype} with K={k.shape[3]} and V={v.shape[3]}"
    )
