"""Draws the grid's ratios as a heat map, in SVG."""

import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from grid_cells import OP_TITLES
from grid_ratios import LEVEL, Ratio, mean
from grid_summary import lines
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from nccl_results import size_text

# Orange and blue stay apart for colour-blind readers, and none is too dark for black figures.
COLOURS = LinearSegmentedColormap.from_list("speed", ["#f0883e", "#f6f6f6", "#4a9fe0"])
# The ratios at which the colours are full.
SLOWEST, FASTEST = 0.5, 3.0
# In cells.
LABEL_WIDTH, GAP = 2.6, 1.5


def colour(value: float) -> tuple[float, float, float, float]:
    full = FASTEST if value > 1 else 1 / SLOWEST
    return COLOURS(0.5 + math.log(value, full) / 2)


def plot(found: Sequence[Ratio], picture: Path) -> None:
    sizes = sorted({one.cell.size for one in found})
    grouped = lines(found)
    ops = list(dict.fromkeys(op for op, _ in grouped))
    height = len(grouped) + GAP * len(ops) + 2
    # A few sizes alone would leave no room for the title.
    width = max(len(sizes), 14) + 0.2
    figure = Figure(figsize=(0.47 * (LABEL_WIDTH + width), 0.21 * height))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-LABEL_WIDTH, width), ylim=(height - 1.7, -1.7))
    axes.set_axis_off()
    left = 0.2 - LABEL_WIDTH
    title = f"Weft's speed over the best Socket setting. Geometric mean: {mean(found):.2f}x."
    axes.text(left, -0.7, f"{title} Bold is under {LEVEL}x.", size=10, va="center")
    top = 0.0
    for op in ops:
        top += GAP
        axes.text(left, top - 0.5, OP_TITLES[op], size=8.5, weight="bold", va="center")
        for x, size in enumerate(sizes):
            axes.text(x + 0.5, top - 0.5, size_text(size), size=7, ha="center", va="center")
        for layout in (layout for own, layout in grouped if own == op):
            axes.text(left, top + 0.5, str(layout), size=8, va="center")
            for size, one in grouped[op, layout].items():
                x = sizes.index(size)
                axes.add_patch(Rectangle((x, top), 1, 1, fc=colour(one.value), ec="white"))
                weight = "bold" if one.is_behind else "normal"
                label = f"{one.value:.2f}"
                axes.text(
                    x + 0.5, top + 0.55, label, size=8, weight=weight, ha="center", va="center"
                )
            top += 1
    with matplotlib.rc_context({"svg.hashsalt": "weft", "svg.fonttype": "none"}):
        # Its own background keeps it readable on a dark page.
        metadata = {"Date": None} if picture.suffix == ".svg" else {}
        figure.savefig(picture, facecolor="white", metadata=metadata)
