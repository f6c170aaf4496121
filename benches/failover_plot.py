#!/usr/bin/env python3
"""Draws the trace that `nccl_bench.py failover` wrote, as SVG. It needs no GPU."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from nccl_failover import FORMAT

TITLES = {"allreduce": "Checked all-reduce loop", "ddp": "PyTorch DDP"}
# Blue and orange stay apart for colour-blind readers.
COLOURS = ("#0072b2", "#e69f00")


def draw(axes: Axes, name: str, run: dict[str, Any], lost: str) -> None:
    # The surviving rail goes at the bottom, where its level is easiest to follow.
    rails = sorted(run["gbit_per_s"], key=lambda rail: rail == lost)
    seconds = [0, *run["seconds"]]
    rates = [[0, *run["gbit_per_s"][rail]] for rail in rails]
    axes.axvspan(run["down"], run["up"], color="0.92", linewidth=0)
    axes.stackplot(seconds, *rates, labels=rails, colors=COLOURS, step="pre", linewidth=0)
    middle = (run["down"] + run["up"]) / 2
    axes.text(middle, 0.9, f"{lost} is down", ha="center", transform=axes.get_xaxis_transform())
    axes.set_title(TITLES[name], loc="left", fontweight="bold", fontsize=11)
    axes.set(xlabel="Seconds", ylabel="Received Gbit/s, stacked", xlim=(0, seconds[-1]))
    axes.set_ylim(0, 1.25 * max(map(sum, zip(*rates, strict=True))))
    axes.spines[["top", "right"]].set_visible(False)


def plot(trace: dict[str, Any], picture: Path) -> None:
    if trace["format"] != FORMAT:
        raise ValueError(f"its format is {trace['format']}, not {FORMAT}")
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = figure.subplots(1, len(trace["runs"]), squeeze=False)[0]
    for axes, (name, run) in zip(panels, trace["runs"].items(), strict=True):
        draw(axes, name, run, trace["lost"])
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    rate = trace["rate"].replace("gbit", " Gbit/s").replace("mbit", " Mbit/s")
    figure.supxlabel(f"Two veth rails of {rate}; {trace['machine']}", fontsize=8)
    # With no date and fixed ids, the same trace gives the same file.
    with matplotlib.rc_context({"svg.hashsalt": "weft", "svg.fonttype": "none"}):
        figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    try:
        plot(json.loads(options.trace.read_text()), options.picture)
    except OSError as error:
        sys.exit(f"failover_plot: {error}")
    except (KeyError, TypeError, ValueError) as error:
        sys.exit(f"failover_plot: {options.trace} is not from `nccl_bench.py failover`: {error}")
