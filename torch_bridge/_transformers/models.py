"""What a patched model does with its arguments before transformers' `forward` gets them.

These are mixins and not hooks, since PEFT calls a model's `forward` directly, which skips hooks.
"""

from collections.abc import Callable
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from torch_bridge._transformers import trees
from torch_bridge._transformers.batch import Batch
from torch_bridge._transformers.flaws import expecting_documents
from torch_bridge._transformers.packing import KEYWORDS


class Model:
    """A mixin that reads a call's batch, and changes its arguments."""

    _q7x2_parameters: tuple[str, ...]  # The names of the positional parameters of `forward`.

    def _q7x2_reads(self: Any, call: dict[str, Any]) -> bool:
        raise NotImplementedError

    def _q7x2_changes(self: Any, batch: Batch) -> dict[str, Any]:
        raise NotImplementedError

    def _q7x2_changes_for_tree(self: Any, call: dict[str, Any], tree: trees.Tree) -> dict[str, Any]:
        raise NotImplementedError

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        run = super().__call__  # type: ignore[misc]
        # Another library's `forward` may never call ours.
        if "forward" in self.__dict__ or type(self).forward is not type(self)._q7x2_forward:
            return self._q7x2_run(run, args, kwargs)
        return run(*args, **kwargs)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        """Libraries such as Liger give a model a `forward` of their own, which PEFT then calls."""
        is_method = name in ("forward", "_old_forward") and isinstance(value, MethodType)
        if is_method and value.__self__ is self and value.__func__ is not type(self)._q7x2_forward:
            value = MethodType(_reading_first(value.__func__), self)
        super().__setattr__(name, value)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._q7x2_run(super().forward, args, kwargs)  # type: ignore[misc]

    def _q7x2_run(self: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        call = dict(zip(self._q7x2_parameters, args, strict=False)) | kwargs
        tokens = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
        is_valid = len(call) == len(args) + len(kwargs)  # Otherwise Python has the better error.
        if not is_valid or tokens is None or tokens.shape[1] == 0 or not self._q7x2_reads(call):
            return run(*args, **kwargs)
        if (tree := trees.read_tree(call)) is not None:
            changes = self._q7x2_changes_for_tree(call, tree)
            packed: Any = tokens.new_ones(len(tokens), dtype=torch.bool)
        else:
            batch = Batch(self, call, tokens)
            changes, packed = self._q7x2_changes(batch), batch.packed_rows()
        with expecting_documents(packed):
            return run(**call | changes)


class TextModel(Model):
    """The stack of decoder layers."""

    def _q7x2_reads(self: Any, call: dict[str, Any]) -> bool:
        return "q7x2_padding" not in call

    def _q7x2_changes(self: Any, batch: Batch) -> dict[str, Any]:
        return batch.for_layers()

    def _q7x2_changes_for_tree(self: Any, call: dict[str, Any], tree: trees.Tree) -> dict[str, Any]:
        return trees.for_layers(self, call, tree)


class LanguageModel(Model):
    """A model with a head, whose losses must know the documents too."""

    def _q7x2_reads(self: Any, call: dict[str, Any]) -> bool:
        is_given = any(call.get(name) is not None for name in ("labels", *KEYWORDS))
        return is_given or _has_router_loss(self, call)

    def _q7x2_changes(self: Any, batch: Batch) -> dict[str, Any]:
        call = batch.call
        # The router's loss weights each token by its value in the mask.
        changes = batch.without_numbers() if _has_router_loss(self, call) else {}
        labels = call.get("labels")
        if labels is not None and call.get("shift_labels") is None and batch.is_packed:
            ignored, kept = batch.unpredictable().to(labels.device), call.get("logits_to_keep")
            kept = kept if isinstance(kept, Tensor) else slice(-labels.shape[-1], None)
            changes["labels"] = labels.masked_fill(ignored[:, kept], call.get("ignore_index", -100))
        return changes

    def _q7x2_changes_for_tree(self: Any, call: dict[str, Any], tree: trees.Tree) -> dict[str, Any]:
        if call.get("labels") is not None and call.get("shift_labels") is None:
            raise ValueError(
                "a prefix tree needs shift_labels in place of labels: the next token in the row "
                "may belong to another branch"
            )
        return {}


def _reading_first(forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        return model._q7x2_run(partial(forward, model), args, kwargs)

    return wrapper


def _has_router_loss(model: Any, call: dict[str, Any]) -> bool:
    by_default = getattr(model.config.get_text_config(), "output_router_logits", False)
    return bool(by_default or call.get("output_router_logits"))
