"""The examples that fine-tune a checkpoint, train it with GRPO, and generate text with it."""

import re

import jax
import numpy as np
import pytest
from flax import nnx
from tokenizers import Tokenizer, decoders, models

from examples import fine_tune, generate_text, grpo
from tests.support.causal_lm import DENSE, MIXED, make_model, named_leaves

LETTERS = "$abcdefghijklmnopqrstuvwxyz ."


@pytest.fixture
def checkpoint(tmp_path):
    make_model(DENSE | {"eos_token_id": 0}).save_pretrained(tmp_path / "first")
    tokenizer = Tokenizer(models.BPE({x: i for i, x in enumerate(LETTERS)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(tmp_path / "first" / "tokenizer.json"))
    (tmp_path / "first" / "tokenizer_config.json").write_text('{"eos_token": "z"}')
    (tmp_path / "first" / "chat_template.jinja").write_text("{{ messages }}")
    (tmp_path / "text").write_bytes(b"one two.\r\n\r\nred fox.\r\n \r\n" * 3)
    return tmp_path / "first"


def test_fine_tuning_resumes_and_its_model_continues_the_documents(checkpoint, tmp_path, capsys):
    def losses(run, steps):
        options = f"--steps {steps} --length 27 --batch 8 --rate 0.02 --dtype float32"
        fine_tune.main(
            [*map(str, (checkpoint, tmp_path / "text", tmp_path / run)), *options.split()]
        )
        return {
            int(k): float(x)
            for k, x in re.findall(r"step (\d+): loss (\S+)", capsys.readouterr().out)
        }

    first, resumed = losses("run", 2), losses("run", 30)
    assert list(first | resumed) == list(range(1, 31)) and min(resumed) == 3
    assert resumed[4] == pytest.approx(losses("unbroken", 4)[4], rel=1e-4)
    assert resumed[30] < first[1] / 20
    for name in ("tokenizer_config.json", "chat_template.jinja"):
        assert (tmp_path / "run" / "model" / name).read_text() == (checkpoint / name).read_text()
    generate_text.main([str(tmp_path / "run" / "model"), "red"])
    assert capsys.readouterr().out == "red fox.\n"


def test_adapters_resume_and_continue_the_documents(checkpoint, tmp_path, capsys):
    paths = [*map(str, (checkpoint, tmp_path / "text", tmp_path / "run"))]
    for steps in (2, 40):
        options = f"--steps {steps} --length 27 --rate 0.02 --dtype float32 --lora 8"
        fine_tune.main([*paths, *options.split()])
    assert re.findall(r"step (\d+)", capsys.readouterr().out) == [*map(str, range(1, 41))]
    generate_text.main([paths[0], "red", "--adapter", str(tmp_path / "run" / "adapter")])
    assert capsys.readouterr().out == "red fox.\n"


def test_grpo_learns_each_prompts_answer(checkpoint, tmp_path, capsys):
    lines = '{"prompt": "one ", "answer": "a"}\r\n\r\n{"prompt": "second", "answer": "b"}\r\n'
    (tmp_path / "problems").write_text(lines, encoding="utf-8-sig")
    paths = [*map(str, (checkpoint, tmp_path / "problems", tmp_path / "adapter"))]
    options = "--steps 60 --batch 4 --samples 32 --tokens 2 --rate 0.005"
    grpo.main([*paths, *options.split()])
    rewards = [*map(float, re.findall(r"reward (\S+)", capsys.readouterr().out))]
    assert np.mean(rewards[:3]) < 0.2 and np.mean(rewards[-3:]) > 0.8
    for prompt, answer in [("one ", "a"), ("second", "b")]:
        generate_text.main([paths[0], prompt, "--tokens", "2", "--adapter", paths[2]])
        assert capsys.readouterr().out.removeprefix(prompt).strip(" .\n") == answer


@pytest.mark.parametrize("line", ['{"prompt": "b"}', "[1]", "prompt,answer"])
def test_a_bad_problem_is_named_by_its_line(line, tmp_path):
    (tmp_path / "problems").write_text('{"prompt": "a", "answer": 1}\n' + line)
    with pytest.raises(ValueError, match='line 2: expected JSON with a "prompt" and an "answer"'):
        grpo.read_problems(tmp_path / "problems")


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_only_the_projections_decay(name):
    weights, optimizer = nnx.state(make_model(MIXED)), fine_tune.make_optimizer(name, 1.0)
    zeros = jax.tree.map(np.zeros_like, weights)
    updates, _ = jax.jit(optimizer.update)(zeros, jax.jit(optimizer.init)(weights), weights)
    moved = {key for key, x in named_leaves(updates).items() if np.any(x)}
    assert moved == {key for key in named_leaves(weights) if "_kernel" in key}
    assert len(moved) == 18


def test_muon_sees_each_projection_as_a_matrix_of_the_models_width():
    for path, x in jax.tree.leaves_with_path(nnx.state(make_model(MIXED))):
        if axes := fine_tune.matrix_axes(path, x):
            sides = [np.prod(np.take(x.shape, side)) for side in axes]
            assert 32 in sides
            assert x.size // np.prod(sides) == (4 if "experts" in path[-2].key else 1)


def test_a_folder_without_a_tokenizer_is_named(checkpoint, capsys):
    (checkpoint / "tokenizer.json").unlink()
    with pytest.raises(SystemExit):
        generate_text.main([str(checkpoint), "red"])
    assert re.search(r"error: .*tokenizer\.json", capsys.readouterr().err)
