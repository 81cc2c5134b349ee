"""Trains LoRA adapters with GRPO, which makes the better of a prompt's sampled answers likelier.

    pip install ".[flax]" tokenizers
    python examples/grpo.py path/to/checkpoint problems.jsonl adapter --steps 200

Each line of the file is like {"prompt": "7 * 6 =", "answer": "42"}. A sample earns 1 if it has the
answer as a word of its own. Put your own task into `reward`. There is no KL penalty.
"""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax  # type: ignore[import-untyped]
from flax import nnx
from tokenizers import Tokenizer

from q7x2_jax import PrefixTree, pack_prefixes
from q7x2_jax.models import CausalLM

CLIP = 0.2


def reward(text: str, answer: str) -> float:
    return float(bool(re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", text)))


@nnx.jit(donate_argnums=(0, 1))
def update(
    model: CausalLM,
    optimizer: nnx.Optimizer,
    tree: PrefixTree,
    drawn: Any,
    old: Any,
    advantages: Any,
) -> None:
    """The tree holds each prompt once. The `drawn` tokens had the log-probabilities `old`."""

    def loss(model: CausalLM) -> jax.Array:
        scores = model.log_probs(tree.input_ids, cu_seqlens=tree.cu_seqlens, parents=tree.parents)
        ratio = jnp.exp(jnp.where(drawn, scores[0][tree.index[:, -old.shape[1] :]] - old, 0))
        gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantages)
        return -jnp.mean(gain, where=drawn)

    optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model))


def read_problems(path: Path) -> list[tuple[str, str]]:
    problems = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        try:
            if line.strip():
                problem = json.loads(line)
                problems.append((str(problem["prompt"]), str(problem["answer"])))
        except (ValueError, KeyError, TypeError) as error:
            where = f"{path}, line {number}"
            raise ValueError(f'{where}: expected JSON with a "prompt" and an "answer"') from error
    if not problems:
        raise ValueError(f"{path} has no problems")
    return problems


def train(arguments: argparse.Namespace) -> None:
    texts, answers = zip(*read_problems(arguments.problems), strict=True)
    tokenizer = Tokenizer.from_buffer((arguments.checkpoint / "tokenizer.json").read_bytes())
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(list(texts))
    prompts = np.array([x.ids for x in encoded], np.int32)
    masks = np.array([x.attention_mask for x in encoded], bool)

    model = CausalLM.from_pretrained(arguments.checkpoint)
    model.add_lora(arguments.rank, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(arguments.rate), wrt=nnx.LoRAParam)
    for step in range(1, arguments.steps + 1):
        chosen = np.random.default_rng(step).integers(len(prompts), size=arguments.batch)
        tokens, old = jax.device_get(
            model.generate(
                prompts[chosen],
                attention_mask=masks[chosen],
                max_new_tokens=arguments.tokens,
                num_samples=arguments.samples,
                key=jax.random.key(step),
                return_log_probs=True,
            )
        )
        if np.isnan(old).any():
            raise ValueError(f"the model's logits are NaN at step {step}")
        rows, ends = chosen.repeat(arguments.samples), np.isin(tokens, model.eos_token_ids)
        drawn = ends.cumsum(axis=1) - ends == 0  # Up to the first end token, and with it.
        samples = (tokenizer.decode(x[~end].tolist()) for x, end in zip(tokens, ends, strict=True))
        rewards = np.array([reward(x, answers[i]) for x, i in zip(samples, rows, strict=True)])
        groups = rewards.reshape(arguments.batch, arguments.samples)
        advantages = (groups - groups.mean(1, keepdims=True)) / (
            groups.std(1, keepdims=True) + 1e-4
        )
        tree = pack_prefixes(np.hstack([prompts[rows], tokens]), np.hstack([masks[rows], drawn]))
        update(model, optimizer, tree, drawn, old, advantages.reshape(-1, 1))
        print(f"step {step}: reward {rewards.mean():.3f}")
        if step % arguments.save_every == 0 or step == arguments.steps:
            model.save_adapter(arguments.adapter, base_model=str(arguments.checkpoint))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("checkpoint", "problems", "adapter"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=8, help="the prompts of a step")
    parser.add_argument("--samples", type=int, default=8, help="for each prompt")
    parser.add_argument("--tokens", type=int, default=64, help="the most in a sample")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--save-every", type=int, default=20, metavar="STEPS")
    arguments = parser.parse_args(argv)
    if arguments.samples < 2 or min(arguments.batch, arguments.tokens, arguments.save_every) < 1:
        parser.error(
            "--samples must be 2 or more, and --batch, --tokens and --save-every 1 or more"
        )
    try:
        train(arguments)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
