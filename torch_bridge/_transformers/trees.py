"""The prefix trees that TRL's `AsyncGRPOTrainer` hands a model. Its attention is TRL's own."""

from typing import Any, NamedTuple

from torch import Tensor

from torch_bridge._masks import Padding
from torch_bridge._transformers.flaws import may_wait
from torch_bridge._transformers.packing import KEYWORDS

_OFFSETS, _PARENTS = "tree_cu_seqlens_q", "tree_segment_parents"


class Tree(NamedTuple):
    offsets: Tensor
    parents: Tensor


def read_tree(given: dict[str, Any]) -> Tree | None:
    """The tree among a call's keywords. Raises for those whose meaning could not be honoured."""
    if given.get("cp_context") is not None:
        raise NotImplementedError("a patched model does not take cp_context")
    names = [name for name, x in given.items() if name.startswith("tree_") and x is not None]
    if not names:
        return None
    if not {_OFFSETS, _PARENTS} <= {*names}:
        raise ValueError(f"a prefix tree needs {_OFFSETS} and {_PARENTS}, got {', '.join(names)}")
    parents, packs = given[_PARENTS], [x for x in KEYWORDS if given.get(x) is not None]
    if not packs:
        return Tree(given[_OFFSETS], parents)
    if may_wait(parents) and (parents < 0).all():  # TRL also describes a plain pack like this.
        return None
    raise ValueError(f"{_PARENTS} and {packs[0]} cannot both be given")


def for_layers(model: Any, call: dict[str, Any], tree: Tree) -> dict[str, Any]:
    """The text model's arguments to add. Raises if a part of it would not follow the tree."""
    config, mask = model.config.get_text_config(), call.get("attention_mask")
    is_square = len(getattr(mask, "shape", ())) == 4
    has_attention = any(x != "linear_attention" for x in config.layer_types)
    if any(getattr(x, "ple", None) is not None for x in model.layers):
        raise NotImplementedError("a patched model with n-gram layers takes no prefix tree")
    if call.get("past_key_values") is not None or call.get("cache") is not None:
        fault = "must come without a cache"
    elif mask is not None and not is_square:
        fault = "must come without a 2-D attention_mask: tokens past its offsets are padding"
    elif call.get("position_ids") is None:
        fault = "needs position_ids, which count each token's place on its path"
    elif has_attention and not is_square and "tree" not in (config._attn_implementation or ""):
        fault = (
            "needs TRL's tree attention or a 4-D attention_mask, got the attention "
            f"{config._attn_implementation!r}"
        )
    else:
        return {"use_cache": False, "q7x2_padding": Padding(), "q7x2_tree": tree}
    raise ValueError(f"a prefix tree {fault}")
