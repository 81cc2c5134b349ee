"""Trains a Gated DeltaNet model on a mesh that cuts the batch, the sequence and the heads.

Each sequence repeats a random pattern, so the next token can be told only from what came a period
earlier, which is often on another device.

    pip install ".[flax]" optax
    JAX_NUM_CPU_DEVICES=8 python examples/train_on_a_mesh.py --data 2 --sequence 2 --tensor 2

For several hosts, start it on each with `--coordinator HOST:PORT --processes N --process-id I`.
"""

import argparse
from collections.abc import Sequence

import jax
import numpy as np
import optax  # type: ignore[import-untyped]
from flax import nnx
from jax import P

from q7x2_jax.nn import GatedDeltaNet

WIDTH, KEY_HEADS, SYMBOLS, PERIOD, BATCH = 64, 4, 32, 12, 8
TOKENS = P("data", "sequence")


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(SYMBOLS, WIDTH, rngs=rngs)
        self.mixer_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.mixer = GatedDeltaNet(
            WIDTH,
            num_k_heads=KEY_HEADS,
            num_v_heads=KEY_HEADS,
            head_k_dim=16,
            head_v_dim=16,
            sharding={"heads": "tensor"},
            rngs=rngs,
        )
        self.head = nnx.Linear(WIDTH, SYMBOLS, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        # Only the sequence is cut by hand. XLA keeps the batch and the heads sharded within.
        cut = P(None, "sequence")
        mix = jax.shard_map(
            lambda mixer, x: mixer(x, axis_name="sequence")[0],
            in_specs=(P(), cut),
            out_specs=cut,
            axis_names={"sequence"},
        )
        x = self.embed(tokens)
        return self.head(x + mix(self.mixer, self.mixer_norm(x)))


def make_batch(rng: np.random.Generator, length: int, mesh: jax.sharding.Mesh) -> list[jax.Array]:
    """Tokens and the ones after them. Every process draws the same, and keeps its own part."""
    patterns = rng.permuted(np.tile(np.arange(SYMBOLS, dtype=np.int32), (BATCH, 1)), axis=1)
    rows, sharding = patterns[:, np.arange(length + 1) % PERIOD], jax.NamedSharding(mesh, TOKENS)
    return [
        jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
        for x in (rows[:, :-1], rows[:, 1:])
    ]


@nnx.jit
def train_step(
    model: Model, optimizer: nnx.Optimizer, tokens: jax.Array, targets: jax.Array
) -> jax.Array:
    def measure(model: Model) -> jax.Array:
        return optax.softmax_cross_entropy(model(tokens), jax.nn.one_hot(targets, SYMBOLS)).mean()

    loss, gradients = nnx.value_and_grad(measure)(model)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def create() -> tuple[Model, nnx.Optimizer]:
    model = Model(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)


def train(data: int, sequence: int, tensor: int, length: int, steps: int) -> list[float]:
    """Trains a new model, and returns each step's loss."""
    # Neighbouring devices share the heads, whose sum is the most frequent traffic.
    devices = np.reshape(jax.devices()[: data * sequence * tensor], (data, sequence, tensor))
    mesh = jax.sharding.Mesh(devices, ("data", "sequence", "tensor"))
    rng, losses = np.random.default_rng(0), []
    with jax.set_mesh(mesh):
        model, optimizer = create()
        for step in range(1, steps + 1):
            losses.append(float(train_step(model, optimizer, *make_batch(rng, length, mesh))))
            if jax.process_index() == 0 and (step <= 5 or step % 25 == 0 or step == steps):
                print(f"step {step:4}   loss {losses[-1]:.6f}")
    return losses


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for axis in ("data", "sequence", "tensor"):
        parser.add_argument(f"--{axis}", type=int, default=1, help=f"devices on the {axis} axis")
    parser.add_argument("--length", type=int, default=64, help="tokens in a whole sequence")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--coordinator", help="HOST:PORT of process 0, which listens there")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    given = parser.parse_args(argv)
    for axis, size in (("data", BATCH), ("sequence", given.length), ("tensor", KEY_HEADS)):
        if (count := getattr(given, axis)) < 1 or size % count:
            parser.error(f"--{axis} must divide {size}, got {count}")
    if given.coordinator:
        jax.distributed.initialize(
            given.coordinator,
            given.processes,
            given.process_id,
            coordinator_bind_address=given.coordinator,
        )
    needed = given.data * given.sequence * given.tensor
    if needed > jax.device_count() or (given.coordinator and needed != jax.device_count()):
        parser.error(f"the mesh has {needed} devices, and JAX sees {jax.device_count()}")
    train(given.data, given.sequence, given.tensor, given.length, given.steps)


if __name__ == "__main__":
    main()
