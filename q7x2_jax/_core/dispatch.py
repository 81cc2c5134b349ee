"""The choice of an implementation for a device."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import jax

from pallas_kernels.runtime.card import H100, Card
from pallas_kernels.runtime.lowering.xla import TARGET, has_compiler
from q7x2_jax._core.checks import check_choice
from q7x2_jax._core.extras import command

Implementation = Literal["triton", "mosaic", "xla"]

_NAMED_CARDS = {
    "H100|H200|GH200|H800": H100,
    "A100|A800|A30": Card(80, 108),
    "A10|A10G|A40|RTX 3090": Card(86, 72),
    "L4|L40|L40S|RTX 4090": Card(89, 128),
    "B200|GB200": Card(100, 148),
    "T4": Card(75, 40),
}
_UNKNOWN_CARD = Card(86, 72)  # What fits this card fits all that the kernels serve.


class FallbackWarning(UserWarning):
    """An op runs on a GPU, but on a slower path than it could."""


@dataclass(frozen=True)
class Passes:
    """One implementation of an op. A kernel's functions also get `card=`.

    Attributes:
        forward: Takes the op's inputs and options, and returns a tuple of outputs.
        backward: Takes the inputs, the outputs' cotangents and the options, and returns a gradient
            for each input that can have one. If None, the `"xla"` forward pass is differentiated.
        obstacle: Takes the inputs and options, and says why they cannot be served, if so.
        recycles: The names of states that `forward` can overwrite. It then gets `spare`, which says
            for each whether it is donated. Otherwise XLA would copy it first.
    """

    forward: Callable[..., Sequence[Any]]
    backward: Callable[..., Sequence[Any]] | None = None
    obstacle: Callable[..., str | None] = lambda *arrays, **options: None
    recycles: tuple[str, ...] = ()


def width_obstacle(what: str, width: int, largest: int) -> str | None:
    """The obstacle of kernels that hold each of `what`, such as `"heads"`, whole in a tile."""
    reason = f"the kernels take {what} of up to {largest} channels, got {width}"
    return reason if width > largest else None


def check_implementation(implementation: object) -> None:
    check_choice("implementation", implementation, ("triton", "mosaic", "xla", None))


def narrow_choice(
    op_name: str, wanted: str | None, platform: str | None, is_exported: bool
) -> str | None:
    """What `wanted` comes to on a platform that has no kernels, or in a program that is exported.

    `platform` is None for any but a CPU and NVIDIA's and AMD's GPUs.
    """
    if platform not in ("cpu", "cuda"):
        reason = "the kernels need an NVIDIA GPU"
        if wanted not in (None, "xla"):
            raise ValueError(f'{op_name} cannot run with implementation="{wanted}": {reason}')
    elif platform == "cuda" and is_exported:
        reason = (
            "XLA may change how it takes Triton kernels, so jax.export refuses them. To export "
            "them all the same, name an implementation and pass "
            f'disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("{TARGET}")]'
        )
    else:
        return wanted
    if wanted is None and platform is not None:
        _warn_of_xla(op_name, reason)
    return wanted or "xla"


def choose(
    op_name: str,
    implementations: Mapping[str, Passes],
    wanted: str | None,
    card: Card | None,
    inputs: Sequence[Any],
    options: Mapping[str, Any],
) -> str:
    """The name of the implementation to run on `card`, which is None off an NVIDIA GPU."""

    def obstacle(name: str) -> str | None:
        if name not in implementations:
            return "the op has no such kernel"
        return _device_obstacle(name, card) or implementations[name].obstacle(*inputs, **options)

    if wanted is not None:
        if reason := obstacle(wanted):
            raise ValueError(f'{op_name} cannot run with implementation="{wanted}": {reason}')
        return wanted
    if card is None and not obstacle("xla"):
        return "xla"
    for name in ("mosaic", "triton"):
        if not obstacle(name):
            return name
    if reason := obstacle("xla"):
        raise ValueError(f'{op_name} cannot run: {obstacle("triton")}, and on "xla" {reason}')
    _warn_of_xla(op_name, obstacle("triton"))
    return "xla"


def _warn_of_xla(op_name: str, reason: str | None) -> None:
    warn_once(f'{op_name} runs on "xla", not on a kernel, because {reason}')


def _device_obstacle(name: str, card: Card | None) -> str | None:
    if name == "mosaic" and (card is None or card.capability != 90):
        return "Mosaic kernels need a Hopper GPU"
    if name == "mosaic" and card is not None and not card.has_mosaic:
        return f"Mosaic kernels need JAX's CUDA plugin. Install it with: {command('jax_plugins')}"
    if name == "triton" and card is not None and card.capability < 80:
        return f"the kernels need compute capability 8.0, and the GPU has {card.capability / 10}"
    # A Mosaic pass has a Triton kernel too.
    if name != "xla" and card is not None and not card.has_triton:
        return f"the XLA of JAX {jax.__version__} does not compile Triton kernels. JAX 0.11.2 does."
    return None


@cache
def warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)


def target_card() -> Card:
    """The GPU that a program is being lowered for: an abstract one, or else the machine's."""
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    for device in cuda_devices():
        if abstract is None or abstract.device_kind == device.device_kind:
            capability = int(device.compute_capability.replace(".", ""))
            return Card(capability, device.core_count, has_triton=has_compiler(device))
    for names, card in _NAMED_CARDS.items():
        if abstract is not None and re.search(rf"\b({names})\b", abstract.device_kind):
            return card
    return _UNKNOWN_CARD


def cuda_devices() -> Sequence[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return ()
