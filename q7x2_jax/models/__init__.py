"""Whole language models, as Flax NNX modules."""

from q7x2_jax._core.extras import needs

with needs("flax", "q7x2_jax.models"):
    from flax import nnx  # noqa: F401
with needs("safetensors", "q7x2_jax.models"):
    import safetensors  # noqa: F401
with needs("huggingface_hub", "q7x2_jax.models"):
    import huggingface_hub  # noqa: F401

from q7x2_jax.models._cache import CausalLMCache
from q7x2_jax.models._causal_lm import CausalLM
from q7x2_jax.models._modules import Mixer, Options
from q7x2_jax.models._tokens import Tokens

__all__ = ["CausalLM", "CausalLMCache", "Mixer", "Options", "Tokens"]
