"""Qwen3.5-0.8B's shape, with a smaller vocabulary. On a CPU it has fewer layers."""

from typing import Any

from benchmarks.clock import ON_GPU

CONFIG: dict[str, Any] = {
    "vocab_size": 32768,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24 if ON_GPU else 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
