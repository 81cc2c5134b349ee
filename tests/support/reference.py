"""Writes `docs/reference.md` from the ops' signatures and docstrings."""

import inspect
import re
import textwrap
from pathlib import Path

import jax.numpy as jnp

import q7x2_jax

PATH = Path(__file__).parents[2] / "docs/reference.md"
OPS = {name: x for name in q7x2_jax.__all__ if inspect.isfunction(x := getattr(q7x2_jax, name))}
del OPS["pack_prefixes"]  # It prepares a batch on the host, and docs/model.md has it.
OPENING = """\
<!-- Written by `make reference`, from the ops' docstrings. -->
# Op reference

Each op is `q7x2_jax.<name>` on arrays and `torch_bridge.<name>` on tensors, with one signature.
[Ops](ops.md) has what they share: `implementation`, dtypes, packing and accuracy.
[Serving](serving.md) explains the arguments for pools.

B is the batch, T the number of tokens, Hk and Hv the numbers of key and value heads, and K and V
their sizes. A state has a row for each of the sequences: B rows, or B·N when each row packs N.
"""


def plain_signature(function):
    bare = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare)).replace(repr(jnp.float32), "float32").replace("'", '"')


def _shapes(annotation):
    """Each shape of a jaxtyping annotation, with `...` for any number of axes."""
    found = re.findall(r"Array, '(.*?)'\]", str(annotation))
    return [
        f"`[{', '.join(re.sub(r'^[*#].*', '...', x) for x in axes.split())}]`" for axes in found
    ]


def _table(function, text):
    """An argument that is documented as "Likewise." shares the row before it."""
    rows, parameters = [], inspect.signature(function).parameters
    for name, meaning in re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", text, re.MULTILINE):
        meaning = " ".join(meaning.split()).replace("|", r"\|")
        if meaning == "Likewise.":
            rows[-1][0] += f", `{name}`"
        elif name != "implementation":
            shapes = _shapes(parameters[name].annotation) * (not meaning.startswith("`["))
            rows.append([f"`{name}`", " or ".join(shapes), meaning])
    lines = [["argument", "shape", "meaning"], ["---"] * 3, *rows]
    return "\n".join(f"| {' | '.join(cells)} |".replace("  ", " ") for cells in lines)


def _entry(name, function):
    summary, *rest = re.split(r"^(Args|Returns|Example):\n", inspect.getdoc(function), flags=re.M)
    parts = dict(zip(rest[::2], rest[1::2], strict=True))
    signature = textwrap.fill(name + plain_signature(function), 100, subsequent_indent="    ")
    results = ", ".join(_shapes(inspect.signature(function).return_annotation))
    paragraphs = [
        f"## `{name}`",
        f"```text\n{signature}\n```",
        summary.strip(),
        _table(function, parts["Args"]) if "Args" in parts else "",
        textwrap.fill(f"Returns {results}. {' '.join(parts.get('Returns', '').split())}", 110),
    ]
    return "\n\n".join(x.rstrip() for x in paragraphs if x) + "\n"


def reference():
    """The ops come in the order of the table of implementations, and then the others."""
    table = PATH.with_name("ops.md").read_text(encoding="utf-8")
    names = dict.fromkeys([*re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE), *OPS])
    return "\n".join([OPENING, *(_entry(name, OPS[name]) for name in names if name in OPS)])


if __name__ == "__main__":
    PATH.write_text(reference(), encoding="utf-8")
