"""Makes a bad argument on one rank raise on all, where the others would wait for it for ever."""

from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed

from q7x2_jax._core.part import describe_part
from torch_bridge._core.dtypes import spec
from torch_bridge._masks import check_beside
from torch_bridge.parallel._ranks import Ranks

_ARRAYS = "q k v g beta a_log dt_bias x weight bias initial_state cu_seqlens".split()  # noqa: SIM905


class Agreement:
    """A context for a call's checks, in which the ranks exchange one message.

    A rank sends its arguments when it calls `compare`, or else the error that it raised before.
    """

    def __init__(self, group: Any, tokens: Any) -> None:
        self.ranks, self._has_sent = Ranks.of(group), False
        self._stream = _side_stream(tokens.device) if getattr(tokens, "is_cuda", False) else None

    def __enter__(self) -> "Agreement":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, Exception) and not self._has_sent:
            self._gather(f"{kind.__name__}: {error}")

    def compare(self, arguments: dict[str, Any], own: Any = None) -> list[Any]:
        """Raises unless all ranks' arguments are alike. Returns each rank's `own`."""
        facts = {name: _described(name, x) for name, x in arguments.items()}
        messages = self._gather((facts, own))
        for rank, message in enumerate(messages):
            if isinstance(message, str):
                raise ValueError(f"rank {rank} of the group raised {message}")
        first = messages[0][0]
        for rank, (other, _) in enumerate(messages):
            for name in first | other:
                if first.get(name) != other.get(name):
                    raise ValueError(
                        f"{name} must be alike on every rank of the group, got {first.get(name)} "
                        f"on rank 0 and {other.get(name)} on rank {rank}"
                    )
        return [each for _, each in messages]

    def _gather(self, message: Any) -> list[Any]:
        self._has_sent, messages = True, [None] * self.ranks.count
        # On a stream of its own, so that the host does not wait for queued kernels.
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            distributed.all_gather_object(messages, message, self.ranks.group)
        return messages


def check_call(op: str, ranks: Ranks, call: dict[str, Any]) -> None:
    """The op's own checks, with the offsets of whole rows. The first argument holds tokens."""
    (first, tokens), *_ = call.items()
    arrays = {name: x for name, x in call.items() if name in _ARRAYS and x is not None}
    for name, x in ({first: tokens} | arrays).items():
        check_beside(name, x, tokens)
    specs = call | {name: spec(x) for name, x in arrays.items()}
    offsets = call.get("cu_seqlens")
    if offsets is not None and not offsets.is_floating_point():
        specs["cu_seqlens"] = offsets.cpu().numpy()
    describe_part(op, ranks, specs.pop(first), **{"cu_seqlens": None} | specs)


def _described(name: str, x: Any) -> str:
    if not isinstance(x, Tensor):
        return repr(x)
    if name == "cu_seqlens":
        return str(x.tolist())
    needs_gradient = x.requires_grad and torch.is_grad_enabled()
    text = f"{x.dtype}{list(x.shape)} on {x.device.type}{' with a gradient' * needs_gradient}"
    if name == "initial_state" or name.startswith("cache."):  # A sum of bits, in any order alike.
        text += f" with the checksum {int(x.detach().float().view(torch.int32).sum())}"
    return text


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
