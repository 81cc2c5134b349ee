"""A whole model in JAX, beside patched transformers. Run `python -m benchmarks.model`.

Both have the same random weights, in Qwen3.5-0.8B's shape and with a trained model's decays.
Generation comes first, because launches stay slower once the profiler has run.
"""

import argparse
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
import transformers
from flax import nnx

import q7x2_jax
import torch_bridge
from benchmarks import clock
from benchmarks.clock import DEVICE, ON_GPU
from benchmarks.config import CONFIG
from q7x2_jax._command.blocks import ModelStep
from q7x2_jax._command.decoder import Decoder
from q7x2_jax.cost._calibration.gates import trained_rates
from q7x2_jax.models import CausalLM

REAL_VOCABULARY = 248_320
LENGTH, PROMPT, NEW_TOKENS = (8192, 60, 256) if ON_GPU else (64, 12, 4)
DOCUMENTS = 8
BOUND = 2e-2  # On the relative difference between the frameworks' losses.


def make_models() -> tuple[CausalLM, Any]:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        theirs = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**CONFIG))
    for seed, layer in enumerate(theirs.model.layers):
        if mixer := getattr(layer, "linear_attn", None):
            mixer.A_log.data.copy_(torch.tensor(trained_rates(len(mixer.A_log), seed)).log())
            mixer.dt_bias.data.fill_(math.log(math.e - 1))  # Its softplus is 1.
    with tempfile.TemporaryDirectory() as folder:
        theirs.to(torch.bfloat16).save_pretrained(folder)
        ours = CausalLM.from_pretrained(folder, allow_16bit_gradients=True)
        return ours, torch_bridge.patch_transformers(theirs)


def tokens(length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(CONFIG["vocab_size"], size=(1, length), dtype=np.int32)


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    clock.finish(call)
    return time.perf_counter() - start


def report(name: str, text: str) -> None:
    print(f"{name:44}{text}", flush=True)


def generation(ours: CausalLM, theirs: Any) -> None:
    ids = tokens(PROMPT)
    calls = {"q7x2": partial(ours.generate, ids, max_new_tokens=NEW_TOKENS)}
    if theirs is not None:
        calls["transformers, static cache"] = partial(
            theirs.eval().generate,
            torch.tensor(ids, device=DEVICE).long(),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            cache_implementation="static",  # On a GPU, transformers then compiles the step.
        )
    for name, call in calls.items():
        first, *later = (seconds(call) for _ in range(4))
        speed = NEW_TOKENS / statistics.median(later)
        report(f"generate: {name}", f"{speed:.0f} tokens/s, first call {first:.1f} s")


def prefill(ours: CausalLM, _: Any) -> None:
    call = partial(ours.generate, tokens(LENGTH), max_new_tokens=1)
    first = seconds(call)
    decoder = Decoder(ours.options.settings.stack, ModelStep(1, LENGTH, 0))
    estimate = q7x2_jax.cost.estimate(decoder, decoder.arrays).total_us
    ((us, _),) = clock.microseconds([call])
    report("prefill: q7x2", f"{us / 1e3:.1f} ms, first call {first:.1f} s")
    report("prefill: q7x2 estimate", f"{estimate / 1e3:.1f} ms on an H100")


def compile_step(model: CausalLM, *arrays: Any) -> tuple[Any, float]:
    """The loss and its gradients, and the GiB that they take with the weights."""

    def step(model: CausalLM, ids: Any, segment_ids: Any) -> Any:
        return jax.value_and_grad(lambda x: x.loss(ids, segment_ids=segment_ids))(model)

    compiled = jax.jit(step).lower(model, *arrays).compile()
    memory: Any = compiled.memory_analysis()
    size = memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
    return compiled, size / 2**30


def step_times(call: Callable[[], Any]) -> str:
    """The two differ by the gaps between kernels, and by the copies that run beside others."""
    elapsed = statistics.median(seconds(call) for _ in range(9))
    ((us, _),) = clock.microseconds([call])
    return f"{elapsed * 1e3:.1f} ms elapsed, {us / 1e3:.1f} ms of kernels"


def training(ours: CausalLM, theirs: Any, *, is_packed: bool) -> None:
    name, ids = "packed step" if is_packed else "step", tokens(LENGTH)
    segment_ids = 1 + np.arange(LENGTH, dtype=np.int32)[None] * DOCUMENTS // LENGTH
    arrays = ids, segment_ids if is_packed else None
    start = time.perf_counter()
    step, gib = compile_step(ours, *arrays)
    loss, first = float(step(ours, *arrays)[0]), time.perf_counter() - start
    times = step_times(partial(step, ours, *arrays))
    report(f"{name}: q7x2", f"{times}, {gib:.1f} GiB, first call {first:.1f} s")
    if theirs is None:
        return

    ids = torch.tensor(ids, device=DEVICE).long()
    positions = torch.arange(LENGTH, device=DEVICE)[None] % (
        LENGTH // DOCUMENTS if is_packed else LENGTH
    )
    labels, weights = ids.where(positions > 0, -100), list(theirs.train().parameters())

    def their_step() -> Any:
        loss = theirs(ids, position_ids=positions, labels=labels).loss
        return loss.detach(), torch.autograd.grad(loss, weights)

    if not math.isclose(loss, wanted := float(their_step()[0]), rel_tol=BOUND):
        raise SystemExit(f"The losses differ: {loss} in JAX and {wanted} in torch")
    gib = (
        (clock.torch_peak_bytes(their_step) or math.nan) + sum(x.nbytes for x in weights)
    ) / 2**30
    report(f"{name}: transformers", f"{step_times(their_step)}, {gib:.1f} GiB")


def vocabulary(ours: CausalLM, _: Any) -> None:
    config = ours.config | {"vocab_size": REAL_VOCABULARY}
    build = partial(CausalLM, config, param_dtype="bfloat16", allow_16bit_gradients=True)
    model = nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0)))
    _, gib = compile_step(model, tokens(LENGTH), None)
    report(f"step with {REAL_VOCABULARY:,} tokens: q7x2", f"{gib:.1f} GiB")


CASES: dict[str, Callable[[CausalLM, Any], None]] = {
    "generate": generation,
    "prefill": prefill,
    "step": partial(training, is_packed=False),
    "packed": partial(training, is_packed=True),
    "vocabulary": vocabulary,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model", description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="all by default")
    parser.add_argument("--alone", action="store_true", help="leave transformers out")
    arguments = parser.parse_args()
    ours, theirs = make_models()
    print(torch.cuda.get_device_name() if ON_GPU else "CPU, with fewer layers and tokens")
    for name, case in CASES.items():
        if name in (arguments.case or CASES):
            case(ours, None if arguments.alone else theirs)


if __name__ == "__main__":
    main()
