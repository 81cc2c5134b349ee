"""The built-in ops."""

from collections.abc import Callable
from typing import Any

from q7x2_jax._ops import chunk_rule
from torch_bridge._buckets import Buckets, Kind
from torch_bridge._definition import Definition
from torch_bridge._register import register


def _built_in(function: Callable[..., Any], describe: Callable[..., Any], **traits: Any) -> Any:
    name = function.__name__
    op = register(Definition(f"q7x2::{name}", function, describe, **traits))
    op.__doc__ = f"`q7x2_jax.{name}` on tensors.\n\n    {(op.__doc__ or '').split('Example:')[0]}"
    return op


def _tokens(*names: str) -> dict[str, Kind]:
    return dict.fromkeys(names, Kind.TOKENS)


_SEQUENCES = {"initial_state": Kind.STATES, "cu_seqlens": Kind.OFFSETS}
_RULE = Buckets(_tokens("q", "k", "v", "g", "beta") | _SEQUENCES, (Kind.TOKENS, Kind.STATES))

chunk_gated_delta_rule = _built_in(
    chunk_rule.chunk_gated_delta_rule,
    chunk_rule.describe,
    activations=("q", "k", "v"),
    buckets=_RULE,
)
