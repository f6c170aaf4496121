"""The cells of the grid, and which rows of a results file belong to each."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import rig_path  # noqa: F401
from nccl_data import RANDOM
from nccl_results import DEFAULT_SOCKET, Row, size_text
from nccl_rig import OPS

KIB, MIB = 1 << 10, 1 << 20
RAIL = "unshaped"
OP_TITLES = {
    "allreduce": "All-reduce",
    "allgather": "All-gather",
    "reducescatter": "Reduce-scatter",
    "broadcast": "Broadcast",
    "sendrecv": "Send and receive",
    "alltoall": "All-to-all",
}


@dataclass(frozen=True)
class Layout:
    hosts: int
    ranks_per_host: int = 1

    @property
    def ranks(self) -> int:
        return self.hosts * self.ranks_per_host

    @property
    def peers(self) -> tuple[str, ...]:
        # socket-a starts two threads for each connection, which more hosts have no cores for.
        return (DEFAULT_SOCKET, *(["socket-a"] if self.hosts == 2 else []), "socket-c")

    @property
    def label(self) -> str:
        """As --layouts takes it."""
        return f"{self.hosts}x{self.ranks_per_host}".removesuffix("x1")

    def __str__(self) -> str:
        sharing = f" of {self.ranks_per_host} ranks" if self.ranks_per_host > 1 else ""
        return f"{self.hosts} hosts{sharing}"


@dataclass(frozen=True)
class Cell:
    op: str
    layout: Layout
    size: int

    def order(self) -> tuple[int, ...]:
        return (OPS.index(self.op), self.layout.ranks_per_host, self.layout.hosts, self.size)

    def __str__(self) -> str:
        return f"{OP_TITLES[self.op].lower()} of {size_text(self.size)} on {self.layout}"


LAYOUTS = [Layout(2), Layout(3), Layout(4), Layout(8), Layout(2, 2)]
# Steps of four from 8 B to 128 MiB, and some between. Two are not powers of two.
SIZES = sorted([*(8 << n for n in range(0, 25, 2)), 16 * KIB, 64 * KIB, 200 * KIB, MIB, 5 * MIB])
CELLS = [Cell(op, layout, size) for op in OPS for layout in LAYOUTS for size in SIZES]
# Four sizes far apart, so that their mean weighs small, medium and large messages alike.
REFERENCE_CELLS = [
    Cell(op, Layout(hosts), size)
    for op in OPS
    for hosts, largest in ((2, 32 * MIB), (4, 32 * MIB), (8, 8 * MIB))
    for size in (8, 64 * KIB, MIB, largest)
]

# Each contender's rounds of one cell in one boot. Only these may be compared with each other.
Contest = dict[str, list[Row]]


def contests(rows: Iterable[Row], nccl: str, extra: str = "") -> dict[Cell, list[Contest]]:
    """The contests under that version of NCCL and those --env settings, the newest last."""
    network = re.escape(", ".join(filter(None, [f"rails: {RAIL}", extra])))
    setup = re.compile(rf"(\d+) ranks, (?:(\d+) a host, )?{network}")
    boots: dict[Cell, dict[tuple[str, str], Contest]] = defaultdict(dict)
    for row in rows:
        if (row.nccl, row.data) == (nccl, RANDOM) and (parts := setup.fullmatch(row.setup)):
            ranks, ranks_per_host = int(parts[1]), int(parts[2] or 1)
            cell = Cell(row.op, Layout(ranks // ranks_per_host, ranks_per_host), row.bytes)
            contest = boots[cell].setdefault((row.machine, row.boot), {})
            contest.setdefault(row.contender, []).append(row)
    return {cell: list(boots[cell].values()) for cell in sorted(boots, key=Cell.order)}
