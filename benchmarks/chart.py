"""Draws the README's chart from the figures that `python -m benchmarks --json FILE` wrote."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

_COLOURS = {"q7x2": "#1b6ec2", "FlashQLA": "#e08a1e", "FLA": "#9aa0a6"}
_PASSES = {"forward": "forward", "both": "forward + backward"}


def draw(data: Any) -> Figure:
    """Every case of the rule in the file, whoever wins it."""
    times = {(x["case"], x["passes"], x["contender"]): x["us"] for x in data["figures"]}
    cases = sorted(
        {case for case, *_ in times if case.startswith("rule")}, key=lambda x: (len(x), x)
    )
    if not cases:
        raise ValueError("the file has no figures for the rule")
    figure = Figure((9, 1.2 + 0.62 * len(cases)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (passes, title) in zip(panels, _PASSES.items(), strict=True):
        for row, case in enumerate(cases):
            own = [times.get((case, passes, name)) for name in _COLOURS]
            if not any(own):
                axes.text(0.01, row, "not measured", va="center", color="grey", style="italic")
            for place, (us, colour) in enumerate(zip(own, _COLOURS.values(), strict=True), -1):
                if us:
                    bar = axes.barh(
                        row + 0.27 * place, us / max(filter(None, own)), 0.25, color=colour
                    )
                    axes.bar_label(bar, [f"{us:,.0f}"], padding=3, fontsize=9)
        axes.set(title=title, xlim=(0, 1.13), xticks=[], ylim=(len(cases) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(cases)), [case.replace("rule", "shape") for case in cases])
    keys = [panels[0].barh(0, 0, color=colour) for colour in _COLOURS.values()]
    figure.legend(keys, list(_COLOURS), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"Gated delta rule on an {data['machine']['device']}: µs, less is better")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("chart", type=Path)
    given = parser.parse_args()
    try:
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "q7x2"}):
            draw(json.loads(given.figures.read_text())).savefig(given.chart)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
