"""Finds the tokens that end a row in `generate`.

The configs of some chat models name only the token that ends a document. The one that ends a turn
is then the tokenizer's `eos_token`.
"""

import json
import warnings
from contextlib import suppress

from huggingface_hub.errors import LocalEntryNotFoundError

from q7x2_jax.models._checkpoint import GENERATION_CONFIG, Source
from q7x2_jax.models._settings import Settings

_TOKENIZER_CONFIG, _TOKENIZER = "tokenizer_config.json", "tokenizer.json"


def with_end_tokens(settings: Settings, source: Source) -> Settings:
    """The tokenizer's joins those of the generation config, and so is saved with them."""
    name = str(source.folder / GENERATION_CONFIG)
    settings = settings.with_generation_config(source.json(GENERATION_CONFIG, required=False), name)
    with suppress(LocalEntryNotFoundError):  # Offline, the cache may hold only the model.
        source.download(_TOKENIZER_CONFIG, _TOKENIZER)
    if (end := _tokenizers_end(source)) is None or end in settings.end_ids:
        return settings
    values = json.loads(settings.generation_config) | {"eos_token_id": [*settings.end_ids, end]}
    return settings.with_generation_config(values, name)


def _tokenizers_end(source: Source) -> int | None:
    """The tokenizer's config names the token. Its id is there too, or only in the tokenizer."""
    try:
        config = source.json(name := _TOKENIZER_CONFIG, required=False)
        token = config.get("eos_token")
        if (token := token["content"] if isinstance(token, dict) else token) is None:
            return None
        ids = {x["content"]: key for key, x in (config.get("added_tokens_decoder") or {}).items()}
        if token not in ids:
            tokenizer = source.json(name := _TOKENIZER, required=False)
            ids = dict(tokenizer.get("model", {}).get("vocab", {}))
            ids |= {x["content"]: x["id"] for x in tokenizer.get("added_tokens", ())}
        if token in ids:
            return int(ids[token])
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{source.folder / name} is not a tokenizer's file: {error!r}") from None
    warnings.warn(
        f"{source.folder} names the end token {token!r}, and has no {_TOKENIZER} with its id. "
        "Pass that id to generate as eos_token_id",
        stacklevel=5,
    )
    return None
