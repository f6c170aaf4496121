#!/usr/bin/env python3
"""Reports the results of `nccl_bench.py grid`: as text, a heat map and tables. It needs no GPU."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import grid_summary
import nccl_results
import rig_path  # noqa: F401
from grid_cells import contests
from grid_plot import plot
from grid_ratios import SOCKETS, WEFT, over_others, ratios
from nccl_options import exit_with
from nccl_results import Row
from nccl_rig import RigError, existing
from pages import write_between


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(description=__doc__)
    add = top.add_argument
    add("results", type=Path)
    add("--nccl-version", metavar="VERSION", help="default: the highest in the file")
    add("--any-build", action="store_true", help="fill in cells from earlier builds of Weft")
    add("--picture", type=Path, help="draw the heat map in this SVG file")
    add("--headline", type=Path, metavar="PAGE", help="write the means and extremes into this page")
    add("--details", type=Path, metavar="PAGE", help="write those and the cells that are behind")
    return top


def choose_version(rows: Sequence[Row], wanted: str | None) -> str:
    versions = sorted({row.nccl for row in rows}, key=lambda text: [*map(int, text.split("."))])
    if wanted and wanted not in versions:
        raise RigError(
            f"nothing was measured under NCCL {wanted}: choose from {', '.join(versions)}"
        )
    return wanted or versions[-1]


def main() -> bool:
    options = parser().parse_args()
    rows = nccl_results.read(existing(options.results, "run nccl_bench.py grid"))
    if not any(row.contender == WEFT for row in rows):
        raise RigError(f"{options.results} has no rows of Weft: run nccl_bench.py grid")
    version = choose_version(rows, options.nccl_version)
    rows = [row for row in rows if row.nccl == version]
    measured = contests(rows if options.any_build else nccl_results.latest(rows), version)
    print(grid_summary.text(measured))
    if not (options.picture or options.headline or options.details):
        return True
    if not (found := ratios(measured, SOCKETS)):
        raise RigError(
            f"{options.results} has no cell of Weft beside Socket: run nccl_bench.py grid"
        )
    if options.picture:
        plot(found, options.picture)
    if options.headline:
        write_between(options.headline, "grid summary", grid_summary.headline(found))
    if options.details:
        details = grid_summary.details(found, over_others(measured))
        write_between(options.details, "grid summary", details)
    return True


if __name__ == "__main__":
    exit_with(main)
