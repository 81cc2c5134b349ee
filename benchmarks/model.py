"""Whole jobs of `CausalLM`, beside transformers. Run `python -m benchmarks.model`.

The models have Qwen3.5-0.8B's shape and vocabulary, random bfloat16 weights, and a trained model's
decays. Those of another model's width have 8 layers. Times are elapsed, through the public calls.
Stock transformers runs FLA if it is installed.
"""

import argparse
import math
import re
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest import mock

import jax
import numpy as np
import torch
from flax import nnx

import q7x2_jax
import torch_bridge
from benchmarks import clock
from benchmarks.clock import DEVICE, ON_GPU
from benchmarks.config import CONFIG
from q7x2_jax._core.cost import profile_file
from q7x2_jax.cost._calibration.gates import trained_rates
from q7x2_jax.models import CausalLM
from torch_bridge import fla

_NARROW = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
_NARROW |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
DENSE = CONFIG | {"model_type": "qwen3_5_text"} | ({"vocab_size": 248_320} if ON_GPU else _NARROW)
EXPERTS = DENSE | {
    "vocab_size": CONFIG["vocab_size"],
    "model_type": "qwen3_5_moe_text",
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_WIDTHS = "hidden_size", "intermediate_size", "num_attention_heads", "linear_num_value_heads"
_WIDE = DENSE | {"num_key_value_heads": 4, "num_hidden_layers": 8 if ON_GPU else 4}
AS_4B, AS_27B = (
    _WIDE | dict(zip(_WIDTHS, sizes, strict=True)) | ({} if ON_GPU else _NARROW)
    for sizes in ((2560, 9216, 16, 32), (5120, 17408, 24, 48))
)
WHOLE_27B = AS_27B | {"num_hidden_layers": 64 if ON_GPU else 4, "tie_word_embeddings": False}
_CARD = profile_file.load("H200" if ON_GPU and "H200" in torch.cuda.get_device_name() else "H100")
PEAK_FLOPS = _CARD.peak_tflops("bfloat16") * 1e12
PEAK_BYTES = _CARD.memory_gb_per_s * 1e9
_SHRINK = 1 if ON_GPU else 128
_DT_BIAS = math.log(math.e - 1)  # Its softplus is 1.
_TIMED_TOKENS = 100 if ON_GPU else 2

Timer = Callable[[], str]
"""Times a job that is ready to run, and describes the result."""


def our_model(config: dict[str, Any], **options: Any) -> CausalLM:
    model = CausalLM(config, param_dtype="bfloat16", rngs=nnx.Rngs(0), **options)
    for seed, layer in enumerate(model.layers):
        if (a_log := getattr(layer.mixer, "a_log", None)) is not None:
            rates = trained_rates(a_log.size, seed).reshape(a_log.shape)
            a_log[...] = np.log(rates).astype(a_log.dtype)
            layer.mixer.dt_bias[...] = np.full(a_log.shape, _DT_BIAS, a_log.dtype)
    return model


def their_model(config: dict[str, Any], is_patched: bool) -> Any:
    import transformers

    torch.manual_seed(0)
    with torch.device(DEVICE):
        settings = transformers.AutoConfig.for_model(**config)
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16)
    for seed, layer in enumerate(model.model.layers):
        if mixer := getattr(layer, "linear_attn", None):
            mixer.A_log.data.copy_(torch.tensor(trained_rates(len(mixer.A_log), seed)).log())
            mixer.dt_bias.data.fill_(_DT_BIAS)
    return torch_bridge.patch_transformers(model) if is_patched else model


def token_ids(config: dict[str, Any], rows: int, length: int) -> np.ndarray:
    shape = rows, max(length // _SHRINK, 2)
    return np.random.default_rng(0).integers(config["vocab_size"], size=shape, dtype=np.int32)


def seconds(call: Callable[[], Any], repeats: int = 9) -> float:
    """The median. The first few calls are slower, while XLA records its CUDA graphs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        clock.finish(call)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def head_channels(config: dict[str, Any]) -> int:
    """Of one head in each layer of full attention, together."""
    return config["num_hidden_layers"] // 4 * config["head_dim"]


@dataclass(frozen=True)
class Training:
    """The loss and its gradients. Packed documents have lengths from a log-normal distribution."""

    rows: int
    length: int
    is_packed: bool = False
    remat: bool = False
    by_log_probs: bool = False
    lora_rank: int = 0
    config: dict[str, Any] = field(default_factory=lambda: DENSE)

    def batch(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tokens, their segment ids and their positions."""
        ids = token_ids(self.config, self.rows, self.length)
        places, starts = np.indices(ids.shape, np.int32)[1], np.zeros(ids.size, bool)
        if self.is_packed:
            lengths = np.random.default_rng(0).lognormal(6.3, 1, ids.size).clip(16, 8192)
            ends = lengths.astype(int).cumsum() // _SHRINK
            starts[ends[ends < ids.size]] = True
        firsts = np.maximum.accumulate(places * starts.reshape(ids.shape), axis=1)
        return ids, firsts + 1, places - firsts

    def flops(self, model: CausalLM) -> float:
        """Three times those of the forward pass's projections and attention."""
        config, (ids, _, positions) = self.config, self.batch()
        used = config.get("num_experts_per_tok", 1) / config.get("num_experts", 1)
        weights = model.embedding.size + sum(
            x.size * (used if "experts_" in name else 1)
            for path, x in jax.tree.leaves_with_path(model)
            if "_kernel" in (name := jax.tree_util.keystr(path))
        )
        scores = (positions + 1.0).sum() * config["num_attention_heads"] * head_channels(config)
        return 6 * weights * ids.size + 12 * scores

    def ours(self) -> Timer:
        model, (ids, segment_ids, _) = our_model(self.config, remat=self.remat), self.batch()
        flops = self.flops(model)
        if self.lora_rank:
            model.add_lora(self.lora_rank, rngs=nnx.Rngs(0))
        graph, trained, frozen = nnx.split(
            model, nnx.LoRAParam if self.lora_rank else nnx.Param, ...
        )

        def loss(trained: Any, frozen: Any, ids: Any, segment_ids: Any) -> Any:
            model = nnx.merge(graph, trained, frozen)
            if self.by_log_probs:
                return -model.log_probs(ids, segment_ids=segment_ids).mean()
            return model.loss(ids, segment_ids=segment_ids)

        start = time.perf_counter()
        arrays = jax.device_put((trained, frozen, ids, segment_ids if self.is_packed else None))
        step = jax.jit(jax.value_and_grad(loss)).lower(*arrays).compile()
        memory: Any = step.memory_analysis()
        size = memory.argument_size_in_bytes + memory.temp_size_in_bytes
        rest = f"{(size + memory.output_size_in_bytes) / 2**30:.1f} GiB"
        rest += f", compiled in {time.perf_counter() - start:.0f} s"

        def timer() -> str:
            taken = seconds(partial(step, *arrays))
            share = "" if self.lora_rank else f"{flops / PEAK_FLOPS / taken:.0%} of the peak, "
            return f"{taken * 1e3:.1f} ms, {share}{rest}"

        return timer

    def theirs(self, is_patched: bool) -> Timer:
        model = their_model(self.config, is_patched).train()
        if self.remat:
            model.gradient_checkpointing_enable()
        if self.lora_rank:
            import peft

            lora = peft.LoraConfig(r=self.lora_rank, target_modules="all-linear")
            model = peft.get_peft_model(model, lora)
        ids, _, positions = (torch.tensor(x, device=DEVICE).long() for x in self.batch())
        batch = {"position_ids": positions, "labels": ids.where(positions > 0, -100)}
        if self.is_packed and not is_patched:  # Its linear layers go by these alone.
            starts = (positions.flatten() == 0).nonzero()[:, 0].tolist()
            batch["cu_seq_lens_q"] = torch.tensor([*starts, ids.numel()], device=DEVICE).int()

        def step() -> None:
            model(ids, **batch, use_cache=False).loss.backward()
            model.zero_grad()

        def timer() -> str:
            taken, weights = seconds(step), sum(x.nbytes for x in model.parameters())
            gib = ((clock.torch_peak_bytes(step) or math.nan) + weights) / 2**30
            return f"{taken * 1e3:.1f} ms, {gib:.1f} GiB"

        return timer


@dataclass(frozen=True)
class Answers:
    """The gradients of `log_probs` for 8 answers of 512 tokens to a prompt of 4,096."""

    as_tree: bool
    remat: bool = True  # The plain rows need it.

    def ours(self) -> Timer:
        model, ids = our_model(DENSE, remat=self.remat), token_ids(DENSE, 8, 4096 + 512)
        prompt = 4096 // _SHRINK
        ids[:, :prompt] = ids[0, :prompt]

        def loss(model: CausalLM, rows: Any) -> Any:
            if not self.as_tree:
                return model.log_probs(rows)[:, prompt:].mean()
            scores = model.log_probs(
                rows.input_ids, cu_seqlens=rows.cu_seqlens, parents=rows.parents
            )
            return scores[0][rows.index][:, prompt:].mean()

        step = jax.jit(jax.value_and_grad(loss))

        def run() -> Any:
            return step(model, q7x2_jax.pack_prefixes(ids) if self.as_tree else ids)

        clock.finish(run)
        return lambda: f"{seconds(run) * 1e3:.1f} ms"

    def theirs(self, is_patched: bool) -> Timer:
        return lambda: "not timed: transformers takes a tree only with TRL's attention"


@dataclass(frozen=True)
class Generation:
    """Reading the prompts, and each further token. The cache has `room` for so many of those."""

    rows: int
    prompt: int
    room: int = 256
    top_p: float | None = None
    config: dict[str, Any] = field(default_factory=lambda: DENSE)

    def bytes(self, model: CausalLM) -> float:
        """Of a step: the weights and the keys are read, and the states read and written."""
        keys = (self.prompt + _TIMED_TOKENS / 2) * head_channels(self.config)
        caches = jax.eval_shape(lambda: model.init_cache(self.rows, 1)).layers
        states = sum(8 * x.recurrent.size for x in caches if hasattr(x, "recurrent"))
        weights = sum(x.nbytes for x in jax.tree.leaves(model))
        return weights + states + 4 * self.rows * self.config["num_key_value_heads"] * keys

    def ours(self) -> Timer:
        model, ids = our_model(self.config), token_ids(self.config, self.rows, self.prompt)
        sampling = {"top_p": self.top_p, "key": jax.random.key(0)} if self.top_p else {}

        def generate(count: int) -> Any:
            # As for a larger `max_new_tokens`, with rows that end after `count` tokens.
            with mock.patch("q7x2_jax.models._causal_lm.round_up", lambda *_: self.room):
                return model.generate(ids, max_new_tokens=count, **sampling)

        first = seconds(partial(generate, 1), 1)

        def timer() -> str:
            prompt, token = prompt_and_token(generate)
            share = self.bytes(model) / PEAK_BYTES / token
            return f"{describe(prompt, token)}, {share:.0%} of the peak, first call {first:.0f} s"

        return timer

    def theirs(self, is_patched: bool) -> Timer:
        """With a static cache, for which transformers compiles its step on a GPU."""
        model = their_model(self.config, is_patched).eval()
        ids = torch.tensor(token_ids(self.config, self.rows, self.prompt), device=DEVICE).long()
        options = {"top_p": self.top_p, "top_k": 0, "do_sample": True} if self.top_p else {}
        options |= {"cache_implementation": "static", "max_cache_len": ids.shape[1] + self.room}

        def generate(count: int) -> Any:
            return model.generate(ids, max_new_tokens=count, **options)

        first = seconds(partial(generate, _TIMED_TOKENS + 1), 1)
        return lambda: f"{describe(*prompt_and_token(generate))}, first call {first:.0f} s"


def prompt_and_token(generate: Callable[[int], Any]) -> tuple[float, float]:
    prompt, more = (seconds(partial(generate, 1 + count), 5) for count in (0, _TIMED_TOKENS))
    return prompt, (more - prompt) / _TIMED_TOKENS


def describe(prompt: float, token: float) -> str:
    return f"prompt {prompt * 1e3:.1f} ms, token {token * 1e3:.2f} ms"


Job = Training | Answers | Generation
JOBS: dict[str, Job] = {
    "step": Training(1, 8192),
    "packed step": Training(1, 8192, is_packed=True),
    "8 rows": Training(8, 2048),
    "8 packed rows": Training(8, 2048, is_packed=True),
    "long packed step": Training(1, 32768, is_packed=True, remat=True),
    "experts": Training(1, 8192, config=EXPERTS),
    "log_probs": Training(1, 8192, by_log_probs=True),
    "LoRA": Training(1, 8192, lora_rank=16),
    "4B's width, packed": Training(1, 8192, is_packed=True, config=AS_4B),
    "27B's width, packed": Training(1, 8192, is_packed=True, config=AS_27B),
    "27B, LoRA": Training(1, 4096, remat=True, lora_rank=16, config=WHOLE_27B),
    "answers, plain": Answers(as_tree=False),
    "answers, tree": Answers(as_tree=True),
    "answers, tree, no remat": Answers(as_tree=True, remat=False),
    "batch 1": Generation(1, 1024),
    "batch 32": Generation(32, 1024),
    "batch 32, room for 8,192": Generation(32, 1024, room=8192),
    "batch 128, top_p": Generation(128, 1024, top_p=0.9),
    "4B's width, batch 32": Generation(32, 1024, config=AS_4B),
    "27B's width, batch 32": Generation(32, 1024, config=AS_27B),
    "prompt of 8,192": Generation(1, 8192),
    "prompt of 8,193": Generation(1, 8193),
}


def on_q7x2_in_fla(job: Job) -> Timer:
    """Stock transformers, with q7x2 as FLA's back end."""

    def timer() -> str:
        fla.install()
        try:
            return job.theirs(is_patched=False)()
        finally:
            fla.uninstall()

    return timer


CONTENDERS: dict[str, Callable[[Job], Timer]] = {
    "q7x2": lambda job: job.ours(),
    "patched": lambda job: job.theirs(is_patched=True),
    "stock": lambda job: job.theirs(is_patched=False),
    **({"installed": on_q7x2_in_fla} if ON_GPU and find_spec("fla") else {}),
}
warnings.filterwarnings("ignore", "the model's parameters have 16 bits")  # None is updated.


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model", description=__doc__)
    parser.add_argument("jobs", nargs="?", default="", help=f"a pattern over: {'; '.join(JOBS)}")
    parser.add_argument("--only", default="", help=f"a pattern over: {'; '.join(CONTENDERS)}")
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name() if ON_GPU else "CPU, with a tiny model and few tokens")
    for name, job in JOBS.items():
        for contender, prepare in CONTENDERS.items():
            if re.search(arguments.jobs, name) and re.search(arguments.only, contender):
                try:
                    result = prepare(job)()
                except torch.OutOfMemoryError:
                    result = "out of memory"
                print(f"{name:28}{contender:10}{result}", flush=True)


if __name__ == "__main__":
    main()
