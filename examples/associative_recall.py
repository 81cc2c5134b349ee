"""Trains a small Gated DeltaNet model to look values up by their keys.

A sequence lists pairs of a key and a value, and then repeats the keys in another order. At each
repeated key the model has to name its value. The pairs are new in every sequence, so the answer can
only come from the layer's recurrent state.

    pip install ".[flax]" optax
    python examples/associative_recall.py
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax  # type: ignore[import-untyped]
from flax import nnx
from jax.typing import ArrayLike

from q7x2_jax.nn import GatedDeltaNet

WIDTH = 64
BATCH = 32


class Model(nnx.Module):
    def __init__(self, symbols: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(2 * symbols, WIDTH, rngs=rngs)
        self.mixer_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.mixer = GatedDeltaNet(
            WIDTH, num_k_heads=2, num_v_heads=4, head_k_dim=32, head_v_dim=16, rngs=rngs
        )
        self.head_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, symbols, rngs=rngs)

    def __call__(self, tokens: ArrayLike) -> jax.Array:
        x = self.embed(jnp.asarray(tokens))
        y, _ = self.mixer(self.mixer_norm(x))
        return self.head(self.head_norm(x + y))


def make_batch(rng: np.random.Generator, pairs: int, symbols: int) -> tuple[np.ndarray, np.ndarray]:
    """Tokens `[BATCH, 3·pairs]`, and the answers to the last `pairs` of them."""

    def shuffled(count: int) -> np.ndarray:
        return rng.permuted(np.tile(np.arange(count), (BATCH, 1)), axis=1)

    keys, values = symbols + shuffled(symbols)[:, :pairs], rng.integers(0, symbols, (BATCH, pairs))
    listing, order = np.stack([keys, values], axis=2).reshape(BATCH, -1), shuffled(pairs)
    queries, answers = (np.take_along_axis(x, order, axis=1) for x in (keys, values))
    return np.concatenate([listing, queries], axis=1), answers


@nnx.jit
def train_step(
    model: Model, optimizer: nnx.Optimizer, tokens: np.ndarray, answers: np.ndarray
) -> tuple[jax.Array, jax.Array]:
    """Learns from a batch, and returns the loss and the accuracy that it had beforehand."""

    def measure(model: Model) -> tuple[jax.Array, jax.Array]:
        logits = model(tokens)[:, -answers.shape[1] :]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, answers)
        return losses.mean(), (logits.argmax(axis=2) == answers).mean()

    metrics, gradients = nnx.value_and_grad(measure, has_aux=True)(model)
    optimizer.update(model, gradients)
    return metrics


def train(steps: int, pairs: int, symbols: int, seed: int = 0) -> float:
    """Trains a new model, and returns its accuracy on the last few batches, all of them unseen."""
    rng, model = np.random.default_rng(seed), Model(symbols, nnx.Rngs(seed))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2, b2=0.98), wrt=nnx.Param)
    start, history = time.perf_counter(), []
    for step in range(1, steps + 1):
        history.append(train_step(model, optimizer, *make_batch(rng, pairs, symbols)))
        if step % 50 == 0 or step == steps:
            loss, accuracy = np.mean(history[-10:], axis=0)
            seconds = time.perf_counter() - start
            print(f"step {step:5}   loss {loss:.3f}   accuracy {accuracy:6.1%}   {seconds:4.0f} s")
    return float(accuracy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--pairs", type=int, default=16, help="pairs in a sequence")
    parser.add_argument("--symbols", type=int, default=32, help="possible keys, and values")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")
    if not 1 <= arguments.pairs <= arguments.symbols:
        parser.error(f"--pairs must be from 1 to --symbols, as keys differ, got {arguments.pairs}")
    train(**vars(arguments))


if __name__ == "__main__":
    main()
