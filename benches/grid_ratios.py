"""Weft's speed over a rival's in each cell of the grid, and what those ratios add up to."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from grid_cells import Cell, Contest
from nccl_results import DEFAULT_SOCKET, TUNED_SOCKETS, Row, latest

WEFT = "weft"
SOCKETS = (DEFAULT_SOCKET, *TUNED_SOCKETS)
# Under this a cell counts as behind. Nearer to 1 is within the noise.
LEVEL = 0.95


@dataclass(frozen=True)
class Ratio:
    cell: Cell
    # Above 1, Weft is faster.
    value: float
    # The fastest of the rivals that were measured, and all of them.
    rival: str
    rivals: tuple[str, ...]
    # The fewest that any of them or Weft had.
    rounds: int
    machine: str
    # Weft's settings and library.
    variant: str

    @property
    def is_behind(self) -> bool:
        # As printed, so that no cell reads 0.95 and is listed as under it.
        return round(self.value, 2) < LEVEL

    def __str__(self) -> str:
        return f"{self.value:.2f}x ({self.cell})"


def median_time(rows: Sequence[Row]) -> float:
    return statistics.median(row.microseconds for row in rows)


def ratio(cell: Cell, contest: Contest, rivals: Sequence[str]) -> Ratio | None:
    present = tuple(name for name in rivals if name in contest)
    if WEFT not in contest or not present:
        return None
    rows = {name: latest(contest[name]) for name in (WEFT, *present)}
    best = min(present, key=lambda name: median_time(rows[name]))
    value = median_time(rows[best]) / median_time(rows[WEFT])
    rounds, ours = min(map(len, rows.values())), rows[WEFT][0]
    return Ratio(cell, value, best, present, rounds, ours.machine, ours.variant)


def ratios(contests: dict[Cell, list[Contest]], rivals: Sequence[str]) -> list[Ratio]:
    """One a cell: of Weft's newest build there, from the boot that measured it most fully."""
    chosen = []
    for cell, boots in contests.items():
        found = [one for contest in boots if (one := ratio(cell, contest, rivals))]
        of_newest_build = [one for one in reversed(found) if one.variant == found[-1].variant]
        if of_newest_build:
            chosen.append(max(of_newest_build, key=lambda one: (len(one.rivals), one.rounds)))
    return chosen


def over_others(contests: dict[Cell, list[Contest]]) -> dict[str, list[Ratio]]:
    """Weft over each contender that is not a Socket setting."""
    names = {name for boots in contests.values() for contest in boots for name in contest}
    others = {name: ratios(contests, [name]) for name in sorted(names - {WEFT, *SOCKETS})}
    return {name: found for name, found in others.items() if found}


def mean(found: Iterable[Ratio]) -> float:
    return statistics.geometric_mean(one.value for one in found)


def worst_first(found: Iterable[Ratio]) -> list[Ratio]:
    return sorted(found, key=lambda one: one.value)
