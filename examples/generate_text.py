"""Continues a prompt with a checkpoint.

pip install ".[flax]" tokenizers
python examples/generate_text.py Qwen/Qwen3.5-0.8B "The delta rule is"
python examples/generate_text.py path/to/checkpoint "Once upon a time" --temperature 0.7
"""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from q7x2_jax.models import CausalLM


def load_tokenizer(checkpoint: str) -> Tokenizer:
    path = Path(checkpoint, "tokenizer.json")
    if not path.parent.is_dir():
        path = Path(hf_hub_download(checkpoint, path.name))
    return Tokenizer.from_buffer(path.read_bytes())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("prompt")
    parser.add_argument("--adapter", help="a folder or a name with LoRA adapters, in PEFT's format")
    parser.add_argument("--tokens", type=int, default=100, help="the most new tokens")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--top-p", type=float, default=0.95)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)
    try:
        model = CausalLM.from_pretrained(arguments.checkpoint)
        if arguments.adapter:
            model.load_adapter(arguments.adapter)
        tokenizer = load_tokenizer(arguments.checkpoint)
        (tokens,) = model.generate(
            jnp.array([tokenizer.encode(arguments.prompt).ids], jnp.int32),
            max_new_tokens=arguments.tokens,
            temperature=arguments.temperature,
            top_p=arguments.top_p,
            key=jax.random.key(arguments.seed),
        ).tolist()
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    if -1 in tokens:
        parser.exit(1, "error: the model's logits are NaN\n")
    text = itertools.takewhile(lambda token: token not in model.eos_token_ids, tokens)
    print(arguments.prompt + tokenizer.decode(list(text)))


if __name__ == "__main__":
    main()
