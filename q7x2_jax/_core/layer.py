"""What a linear-attention layer does between its convolution and its norm, in JAX and in torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from pallas_kernels.delta_rule.common.arguments import FEW_TOKENS as FEW_TOKENS
from pallas_kernels.delta_rule.common.states import resumable_size
from pallas_kernels.mixer_step import suits_one_kernel as suits_one_kernel
from q7x2_jax._core.dispatch import Implementation
from q7x2_jax._core.pool_checks import SlotIndices, by_name
from q7x2_jax._core.segments import with_row_states

Array = TypeVar("Array", bound=Any)
"""A JAX array or a torch tensor."""

StatefulOp = Callable[..., Any]
"""A convolution or a rule: it gives its outputs, and a state or None."""

Adapter = Callable[[StatefulOp], StatefulOp]
"""Makes the convolution and the chunked rule into those that a layer's call needs."""


class Ops(NamedTuple):
    gates: Callable[..., Any]
    chunked: Callable[..., Any]
    recurrent: Callable[..., Any]


class Memory(NamedTuple, Generic[Array]):
    """What a call goes on from: the cache, and offsets. With `indices`, the states are pools."""

    conv: Array | None = None
    recurrent: Array | None = None
    offsets: Array | None = None
    indices: SlotIndices | None = None


class RuleTokens(NamedTuple, Generic[Array]):
    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array


@dataclass
class Mixer(Generic[Array]):
    """A layer's sizes and gates. Each framework has a subclass.

    `dt_bias` is `[heads]`, or `[heads, key_size]` for a decay for each channel. Without it and
    `a_log`, that decay comes already activated.
    """

    OPS: ClassVar[Ops]
    key_size: int
    value_size: int
    a_log: Array | None
    dt_bias: Array | None
    implementation: Implementation | None
    beta_scale: float = 1.0
    lower_bound: float | None = None
    batch_invariant: bool = False

    def float_sigmoid(self, x: Array) -> Any:
        raise NotImplementedError

    @property
    def has_channel_gates(self) -> bool:
        return self.dt_bias is None or self.dt_bias.ndim == 2

    @property
    def others(self) -> Implementation | None:
        return unless_mosaic(self.implementation, self.batch_invariant)

    def tokens(self, qkv: list[Array], b: Array, a: Array) -> RuleTokens[Array]:
        """From the convolution's outputs and the gates' projections."""
        gates = partial(self.OPS.gates, beta_scale=self.beta_scale, implementation=self.others)
        if not self.has_channel_gates:  # One launch serves both.
            beta, g = gates(b, a, self.a_log, self.dt_bias)
        else:  # The rule's kernels activate such a decay.
            g = a.reshape(*b.shape, self.key_size)
            if self.batch_invariant and self.a_log is not None:  # The frameworks' sigmoids differ.
                beta, _ = gates(b, b, self.a_log, self.a_log)
            else:
                beta = self.beta_scale * self.float_sigmoid(b)
        (q, k, v), size = qkv, self.key_size
        return RuleTokens(by_head(q, size), by_head(k, size), by_head(v, self.value_size), g, beta)

    def rule(
        self,
        tokens: RuleTokens[Array],
        memory: Memory[Array],
        keep_state: bool = False,
        op: StatefulOp | None = None,
    ) -> tuple[Array, Array]:
        """The output, and the last state if there was a first or it is to be kept.

        `op` stands in for the form of the rule that suits the call.
        """
        ops, implementation, keywords = self.OPS, self.implementation, by_name(memory.indices)
        keep_state = keep_state or memory.recurrent is not None
        if self.batch_invariant:
            keywords.update(batch_invariant=True, state_layout="resumable" if keep_state else "kv")
        elif op is None and is_decode_step(tokens.v.shape[1], memory.indices):
            op, implementation = ops.recurrent, unless_mosaic(implementation)
        if self.has_channel_gates and self.dt_bias is not None:
            keywords.update(a_log=self.a_log, dt_bias=self.dt_bias, lower_bound=self.lower_bound)
        return (op or ops.chunked)(
            tokens.q,
            tokens.k,
            tokens.v,
            g=tokens.g,
            beta=tokens.beta,
            initial_state=memory.recurrent,
            output_final_state=keep_state,
            cu_seqlens=memory.offsets,
            normalize_qk=True,
            implementation=implementation,
            **keywords,
        )


def adapter_for(xp: ModuleType, parents: Any, ids: Any, cache: Any) -> Adapter | None:
    """For a call whose offsets and cache do not say all about its sequences."""
    if parents is not None:
        return lambda op: partial(op, parents=parents)
    if ids is not None and cache is not None and ids.shape[1] != 1:
        return lambda op: partial(with_row_states, xp, op)
    return None


def is_decode_step(length: int, indices: SlotIndices | None) -> bool:
    """Whether rows take the recurrent form of the rule.

    Longer rows take the chunked form, which finds any short sequences among their offsets itself.
    """
    if indices is None:
        return length <= FEW_TOKENS
    return indices.state.ndim == 2 or (length <= FEW_TOKENS and indices.snapshot is None)


def unless_mosaic(
    implementation: Implementation | None, batch_invariant: bool = False
) -> Implementation | None:
    """What a layer's `implementation` means for an op other than the chunked rule."""
    return "triton" if batch_invariant else None if implementation == "mosaic" else implementation


def state_shape(
    keys: int, values: int, has_channel_gates: bool, batch_invariant: bool
) -> tuple[int, ...]:
    """Of one head in a layer's cache."""
    size = resumable_size(keys, values, keys if has_channel_gates else 1)
    return (size,) if batch_invariant else (keys, values)


def by_head(x: Array, size: int) -> Array:
    """`[B, T, H·size]` as `[B, T, H, size]`."""
    return x.reshape(x.shape[0], x.shape[1], x.shape[2] // size, size)
