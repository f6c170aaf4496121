"""Measures the cells of the grid that a results file lacks, one layout after another."""

from collections.abc import Sequence
from pathlib import Path

import grid_summary
import nccl_results
import rig_path  # noqa: F401
from grid_cells import RAIL, Cell, Contest, Layout, contests
from nccl_compare import Effort, Setup, compare, variant
from nccl_data import RANDOM, data
from nccl_rig import Environment, Rig

TUNER_OFF = "tuner-off"


def is_complete(contest: Contest, names: Sequence[str], rounds: int) -> bool:
    return all(len(contest.get(name, [])) >= rounds for name in names)


def grid(
    rig: Rig,
    contenders: dict[Layout, dict[str, Environment]],
    ops: Sequence[str],
    sizes: Sequence[int],
    extra: Environment,
    effort: Effort,
    results: Path,
) -> bool:
    """A cell is done once any one boot has all its rounds. Prints the ratios of all that are."""
    variants = {n: variant(own) for named in contenders.values() for n, own in named.items()}
    nccl = rig.nccl_version()

    def measured() -> dict[Cell, list[Contest]]:
        rows = nccl_results.read(results) if results.exists() else []
        current = (r for r in rows if r.variant == variants.get(r.contender))
        return contests(current, nccl, nccl_results.settings_text(extra))

    passed, earlier = True, measured()
    for layout, named in contenders.items():
        lacking = [
            cell
            for cell in (Cell(op, layout, size) for op in ops for size in sizes)
            if not any(
                is_complete(one, list(named), effort.rounds) for one in earlier.get(cell, [])
            )
        ]
        if not lacking:
            print(f"{layout}: measured already")
            continue
        setup = Setup(layout.ranks, [RAIL], None, extra, ranks_per_host=layout.ranks_per_host)
        own_ops, own_sizes = sorted({c.op for c in lacking}), sorted({c.size for c in lacking})
        passed &= compare(
            rig, setup, data(RANDOM), named, own_ops, own_sizes, effort, results
        ).passed
    print(f"\n{grid_summary.text(measured())}")
    if not passed:
        print("A contender failed: see FAIL above. Run again to measure what is missing.")
    return passed
