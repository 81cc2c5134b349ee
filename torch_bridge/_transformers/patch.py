"""Finds a model's layers, and gives each a subclass with another `forward`.

transformers' kernel functions are module globals, so replacing those would change every model.
"""

import inspect
from functools import cache, wraps
from types import MethodType
from typing import Any

from torch import nn

from q7x2_jax._core.configs.families import FAMILIES
from q7x2_jax._core.configs.linear import ACTIVATIONS
from torch_bridge._transformers import layers, models
from torch_bridge._transformers.ngrams import NGrams, hand_on_batch

_LAYERS: dict[str, type[layers.Layer]] = {
    **dict.fromkeys(("bailing_hybrid", "glm5_next", "kimi_linear"), layers.Kimi),
    "olmo_hybrid": layers.OlmoHybrid,
    "qwen3_5": layers.Qwen,
    "qwen3_next": layers.Qwen3Next,
}
_LAYER_NAMES = "GatedDeltaNet", "DeltaAttention", "TextLinearAttention"
_HEAD_NAMES = "ForCausalLM", "ForConditionalGeneration"
_MAKERS = "transformers.", "kernels."  # The packages that define and wrap a stock `forward`.
_HUB_KERNEL = "_kernel_repo"  # The `kernels` package sets it on a module that runs a hub kernel.


def patch(model: nn.Module, implementation: str | None, batch_invariant: bool) -> None:
    changes: list[tuple[nn.Module, type]] = []
    for name, layer in model.named_modules():
        if family := _family(layer, _LAYER_NAMES):
            _check(name or type(layer).__name__, layer)
            changes.append((layer, _LAYERS[FAMILIES[family].layout]))
            # A norm that something else has replaced goes on running as it does.
            norms = [x for x in layer.modules() if _family(x, "RMSNormGated")]
            changes += [(norm, layers.Norm) for norm in norms if _has_known_forward(norm)]
        elif _family(layer, "PLELayer"):
            changes.append((layer, NGrams))
    if not changes:
        kind = getattr(getattr(model, "config", None), "model_type", None) or type(model).__name__
        raise ValueError(
            f"model must have linear-attention layers of one of the types {', '.join(FAMILIES)}, "
            f"got a {kind} model with none"
        )
    for module, behaviour in changes:
        _change(module, behaviour, implementation, batch_invariant)
    for module in model.modules():
        if _family(module, "Model") and hasattr(module, "embed_tokens"):
            _wrap(module, models.TextModel)
        elif _family(module, _HEAD_NAMES):
            _wrap(module, models.LanguageModel)
        elif isinstance(getattr(module, "ple", None), NGrams):
            _hook_once(module, hand_on_batch)


def _hook_once(module: Any, hook: Any) -> None:
    if not hasattr(module, "_q7x2_is_hooked"):
        module.register_forward_pre_hook(hook, with_kwargs=True)
        module._q7x2_is_hooked = True


def _family(module: nn.Module, ending: str | tuple[str, ...]) -> str | None:
    """That of the nearest of the module's classes that transformers defines, if it ends so."""
    unpatched = (x for x in type(module).__mro__ if "_q7x2_stock_class" not in vars(x))
    stock = next((x for x in unpatched if x.__module__.startswith("transformers.models.")), None)
    if stock is None or not stock.__name__.endswith(ending):
        return None
    family = stock.__module__.split(".")[2]
    return family if family in FAMILIES else None


def _check(name: str, layer: Any) -> None:
    if not _has_known_forward(layer):
        raise ValueError(
            f"{name} must run transformers' own forward, got one that something else has replaced"
        )
    if ACTIVATIONS.get(layer.activation) != "silu":
        raise ValueError(f"{name} must have the activation 'silu', got {layer.activation!r}")
    if not 2 <= layer.conv_kernel_size <= 8:
        raise ValueError(
            f"{name} must have from 2 to 8 convolution taps, got {layer.conv_kernel_size}"
        )
    for norm in layer.modules():
        if _family(norm, "RMSNormGated") and norm.activation not in ACTIVATIONS:
            raise ValueError(
                f"{name} must have the gate activation 'silu' or 'sigmoid', got {norm.activation!r}"
            )


def _forward_name(module: nn.Module) -> str:
    """The attribute that holds the real `forward`, which accelerate's hooks rename."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _has_known_forward(module: nn.Module) -> bool:
    """Whether the module runs transformers' own `forward`, or the hub kernel that it picks."""
    if _HUB_KERNEL in vars(module):
        return True
    function: Any = getattr(getattr(module, _forward_name(module)), "__func__", None)
    if function in (layers.Layer.forward, layers.Kimi.forward, layers.Norm.forward):
        return True
    # A trainer may have replaced it on the class, and under the same name.
    while getattr(function, "__globals__", {}).get("__name__", "").startswith(_MAKERS):
        if not hasattr(function, "__wrapped__"):
            return True
        function = function.__wrapped__
    return False


def _change(module: Any, behaviour: type, implementation: str | None, invariant: bool) -> None:
    if not isinstance(module, behaviour):
        module.__class__ = _subclass(behaviour, module.__class__)
    module._q7x2_implementation, module._q7x2_batch_invariant = implementation, invariant
    vars(module).pop(_HUB_KERNEL, None)
    if (name := _forward_name(module)) in vars(module):
        setattr(module, name, MethodType(type(module).forward, module))


def _wrap(model: Any, behaviour: type) -> None:
    """Unlike a layer, a model keeps a `forward` that another library gave it."""
    if isinstance(model, behaviour):
        return
    original: Any = type(model)
    model.__class__ = _subclass(behaviour, original)
    if (name := _forward_name(model)) in vars(model):
        setattr(model, name, vars(model)[name])  # The subclass wraps what is set.


@cache
def _subclass(behaviour: Any, original: Any) -> type:
    """Makes the patched subclass.

    It keeps the name, which device maps and FSDP policies match, and the module, by which
    transformers looks up what a model supports.
    """

    def reduce(self: Any, protocol: int) -> Any:
        # pickle could not find the subclass by that name.
        return _blank, (behaviour, original), self.__getstate__()

    members = {
        "__module__": original.__module__,
        "__reduce_ex__": reduce,
        "_q7x2_batch_invariant": False,
        "_q7x2_stock_class": original,
        "_q7x2_stock_forward": staticmethod(original.forward),
        # Otherwise `train()` and `eval()` would put hub kernels in the place of q7x2's.
        "kernel_condition": staticmethod(lambda module: False),
    }
    if issubclass(behaviour, models.Model):

        @wraps(original.forward)  # `generate` and trainers read the signature.
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            return behaviour.forward(self, *args, **kwargs)

        members |= {"forward": forward, "_q7x2_forward": forward}
        members["_q7x2_parameters"] = _positional_names(original)
    return type(original.__name__, (behaviour, original), members)


def _positional_names(model: type) -> tuple[str, ...]:
    """Those of the nearest `forward` that does not just pass on its `*args`."""
    for each in model.__mro__:
        if "forward" in vars(each):
            found = inspect.getfullargspec(inspect.unwrap(vars(each)["forward"]))
            if found.args[1:]:
                return tuple(found.args[1:])
    return ()


def _blank(behaviour: type, original: type) -> Any:
    return object.__new__(_subclass(behaviour, original))
