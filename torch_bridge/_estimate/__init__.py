"""The torch front end of `q7x2_jax.cost`."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from q7x2_jax._core.cost import profile_file as _profile_file
from q7x2_jax._core.cost.schedule import schedule
from q7x2_jax.cost import Report
from torch_bridge._core import torch_internals as internals
from torch_bridge._estimate.recorder import Recorder
from torch_bridge._estimate.whole_ops import WholeOps


class _FakeMode(internals.FakeTensorMode):
    """Its tensors call it for as long as they live, and would turn real ops into fake ones."""

    has_ended = False

    def dispatch(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        if self.has_ended and func.namespace != "prim":
            raise RuntimeError(
                f"{func} got a tensor without data, which was made during torch_bridge.estimate. "
                "Make a new cache, optimizer or whatever else has kept it"
            )
        return super().dispatch(func, *args, **kwargs)


def estimate(
    fn: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    device: str | os.PathLike[str] = "H100",
) -> Report:
    """What `fn(*args, **kwargs)` would cost on a GPU in eager mode.

    It is called once on tensors without data. No tensor's values or gradient change. An object
    that keeps tensors from the call, such as a cache or a new optimizer, raises when it uses them.

    Args:
        fn: A function or a module. It may call `backward`.
        args: Its tensors may be real or on the meta device, as may its parameters.
        kwargs: The same, by name.
        device: `"H100"`, `"H200"`, `"A100"`, or the path of a profile file.

    Raises:
        ValueError: For an unknown device, a bad profile file, a misused marker, or a function that
            needs its tensors' values.

    Example:
        >>> import torch, torch_bridge
        >>> layer = torch.nn.Linear(4096, 4096, device="meta")
        >>> report = torch_bridge.estimate(layer, torch.empty(8, 4096, device="meta"))
        >>> [(event.name, event.flops >> 20) for event in report.events]
        [('matmul', 256)]
    """
    profile = _profile_file.load(device)
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    # Libraries skip their checks of a mask's values for fake tensors, though not for meta ones.
    fake = _FakeMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    args, named = internals.map_tensors(fake.from_tensor, (args, dict(kwargs or {})))
    recorder = Recorder(profile, fake)
    try:
        with fake, recorder, WholeOps(recorder):
            fn(*args, **named)
    except (internals.DataDependentOutputException, internals.DynamicOutputShapeException) as error:
        raise ValueError(
            f"{error.func} needs a tensor's values, and an estimate has only shapes"
        ) from error
    finally:
        recorder.restore_gradients()
        fake.has_ended = True
    return schedule(recorder.finished_program(), profile)
