"""q7x2 as a back end in the registry of an installed flash-linear-attention.

FLA asks each back end in turn whether it takes a call, and runs its own kernels if none does.
"""

import inspect
import logging
import os
from collections import Counter
from collections.abc import Callable
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any, ClassVar

from q7x2_jax._core.dispatch import warn_once
from torch_bridge.fla import _conv
from torch_bridge.fla._gated_delta_rule import chunk_gated_delta_rule
from torch_bridge.fla._kda import chunk_kda
from torch_bridge.fla._obstacles import obstacle

_REGISTRIES_OF_0_5 = (
    "fla.ops.gated_delta_rule.backends:gdr_registry",
    "fla.ops.kda.backends:kda_registry",
    "fla.modules.backends:modules_registry",
)
_calls: Counter[tuple[str, str]] = Counter()


def install() -> None:
    """Makes FLA's own `chunk_gated_delta_rule`, `chunk_kda` and convolution run on q7x2.

    It registers q7x2 as FLA's first back end, for this process. So it also reaches code that has
    already imported those functions. A call that q7x2 cannot serve goes on to FLA, with one
    `FallbackWarning` for each reason.

    Raises:
        ImportError: If FLA is missing, or older than 0.5.2.
        RuntimeError: If FLA's back ends are turned off.
    """
    version = _version()
    if os.environ.get("FLA_DISABLE_BACKEND_DISPATCH") == "1":
        raise RuntimeError("q7x2 is one of FLA's back ends: unset FLA_DISABLE_BACKEND_DISPATCH")
    is_old = version < (0, 6)
    conv = "fla.modules.conv.triton.ops" if is_old else "fla.modules.causal_conv1d.ops"
    functions = [
        _Function("fla.ops.gated_delta_rule.chunk", chunk_gated_delta_rule),
        _Function("fla.ops.kda.chunk", chunk_kda),
        _Function(conv, _conv.causal_conv1d_fwd),
        _Function(conv, _conv.causal_conv1d_bwd),
    ]
    base = resolve_name("fla.ops.backends:BaseBackend" if is_old else "fla.backends:BaseBackend")
    backend = type("Q7x2Backend", (_Backend, base), {x.name: x for x in functions})
    if is_old:
        for registry in _REGISTRIES_OF_0_5:
            resolve_name(registry).register(backend())
    else:
        entries: list[Any] = [x.theirs for x in functions]
        if version == (0, 6, 0):  # It has this rule under its folder's name.
            entries[0] = "gated_delta_rule"
        for entry in entries:
            resolve_name("fla.backends:register")(entry)(backend)
    _Backend.is_installed = True


def uninstall() -> None:
    """Gives all calls back to FLA. Without `install()` before it, it does nothing."""
    _Backend.is_installed = False


def calls() -> Counter[tuple[str, str]]:
    """Counts this process's calls while q7x2 was installed, by FLA's function and by who ran it.

    A key is such as `("chunk_kda", "q7x2")` or `("causal_conv1d_fwd", "fla")`.
    """
    return _calls.copy()


def _version() -> tuple[int, ...]:
    found = getattr(resolve_name("fla"), "__version__", "") if find_spec("fla") else ""
    version = tuple(int(x) for x in found.split(".")[:3] if x.isdigit())
    if version < (0, 5, 2):
        raise ImportError(
            f"install needs flash-linear-attention 0.5.2 or newer, got {found or 'none'}. Install "
            'it with: pip install "flash-linear-attention>=0.5.2"',
            name="fla",
        )
    return version


class _Function:
    """Runs `ours` on a call of FLA's function of the same name."""

    def __init__(self, module: str, ours: Callable[..., Any]) -> None:
        self.name, self.ours = ours.__name__, ours
        self.theirs = resolve_name(f"{module}:{self.name}")
        self._parameters = tuple(inspect.signature(self.theirs).parameters)

    def by_name(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The order of FLA's parameters differs between its versions."""
        return dict(**dict(zip(self._parameters, args, strict=False)), **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = self.ours(**self.by_name(args, kwargs))
        if not _calls[self.name, "q7x2"]:
            logging.getLogger("q7x2").warning("FLA's %s runs on q7x2.", self.name)
        _calls[self.name, "q7x2"] += 1
        return results


class _Backend:
    """A mixin for FLA's `BaseBackend`. Its registry cannot forget one, so this has a switch."""

    backend_type = "q7x2"
    priority = -1  # Before all of FLA's own.
    is_installed: ClassVar[bool] = False

    @classmethod
    def is_available(cls) -> bool:
        return _Backend.is_installed

    def verify(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[bool, str | None]:
        function = getattr(self, name, None)
        if function is None:
            return False, "q7x2 has no such function"
        reason = obstacle(function.ours, function.by_name(args, kwargs))
        if reason is not None:
            _calls[name, "fla"] += 1
            warn_once(f"FLA's {name} does not run on q7x2 for calls like this one: {reason}")
        return reason is None, reason
