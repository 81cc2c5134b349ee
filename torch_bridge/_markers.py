"""The markers of `q7x2_jax.markers`, as `torch.ops.q7x2._internal_<name>`.

A custom op may not return its input, and a clone is a copy. So a marker returns a view, and shows
it to a private op that does nothing. Compilers keep that op for its effect, and `estimate` and
`streams` watch for it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from q7x2_jax._core.cost.program import Mark
from q7x2_jax._core.marker_primitives import check_stream
from torch_bridge._core import torch_internals as internals

_library = torch.library.Library("q7x2", "FRAGMENT")
_TAGS = (torch.Tag.pt2_compliant_tag,)


def _define_private(schema: str, body: Any) -> Any:
    name = _library.define(schema, tags=_TAGS)
    _library.impl(name, body, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"q7x2::{name}", body, lib=_library)
    internals.keep_in_order(_library, f"q7x2::{name}")
    return getattr(torch.ops.q7x2, name).default


def _new_token(x: Tensor, stream_id: int) -> Tensor:
    # On a GPU, even a scalar would take a kernel to fill.
    return torch.zeros((), dtype=torch.int64, device="meta" if x.is_meta else "cpu")


mark = _define_private(
    "_mark(Tensor x, str marker, int number, Tensor[] deps) -> ()", lambda *_: None
)
token = _define_private("_token(Tensor x, int stream_id) -> Tensor", _new_token)


def _marked(marker: str, x: Tensor, number: int, deps: Sequence[Tensor] = ()) -> Tensor:
    view = x.view_as(x)
    mark(view, marker, number, list(deps))
    return view


def _wait_and_bind(x: Tensor, stream_id: int, deps: Sequence[Tensor]) -> Tensor:
    for dep in deps:
        if dep.dtype != torch.int64 or dep.ndim != 0:
            raise TypeError(
                f"deps must be tokens from _internal_record, got a {dep.dtype} tensor of shape "
                f"{list(dep.shape)}"
            )
    return _marked(Mark.BIND, x, check_stream(stream_id), deps)


def _define(signature: str, body: Any) -> None:
    name = _library.define(f"_internal_{signature}", tags=_TAGS)
    _library.impl(name, body, "CompositeImplicitAutograd")


for _name in (Mark.BEGIN, Mark.END, Mark.COPY):
    _define(f"{_name}(Tensor(a) x, int id) -> Tensor(a)", partial(_marked, _name))
_define(f"{Mark.BIND}(Tensor(a) x, int stream_id, Tensor[] deps) -> Tensor(a)", _wait_and_bind)
_define(f"{Mark.RECORD}(Tensor x, int stream_id) -> Tensor", lambda x, i: token(x, check_stream(i)))
