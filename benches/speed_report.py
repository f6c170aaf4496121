#!/usr/bin/env python3
"""Turns the results of `benches/speed` into the manual's table and plot. It needs no GPU."""

import argparse
import statistics
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib
import nccl_results
import rig_path  # noqa: F401
from matplotlib.figure import Figure
from nccl_data import INTEGERS, RANDOM, describe
from nccl_results import DEFAULT_SOCKET, TUNED_SOCKETS, Row, markdown, size_text
from nccl_rig import RigError
from pages import write_between

TWO, FOUR = "2 ranks, rails: unshaped", "4 ranks, rails: unshaped"
CONFINED = f"{TWO}, 3 cores a rank"
SHAPED, UNEVEN = "2 ranks, rails: 10gbit", "2 ranks, rails: 10gbit + 2.5gbit"
SOCKETS = (DEFAULT_SOCKET, *TUNED_SOCKETS)
LARGE = 128 << 20
# 10 Gbit/s in GB/s, less the Ethernet, IP and TCP headers of each 1514-byte frame.
SHAPED_PAYLOAD = 1.25 * 1448 / 1514


class Case:
    """The rounds of one operation at one size in one setup, from the newest boot and build."""

    def __init__(self, rows: Sequence[Row], setup: str, size: int, op: str = "allreduce") -> None:
        matching = [row for row in rows if (row.setup, row.op, row.bytes) == (setup, op, size)]
        if not matching:
            raise RigError(f"{setup} has no {op} of {size_text(size)}: run benches/speed")
        self.size = size
        self.rows = nccl_results.latest([row for row in matching if row.boot == matching[-1].boot])

    def median(self, contender: str, field: str) -> float:
        values = [getattr(row, field) for row in self.rows if row.contender == contender]
        return float(statistics.median(values))

    def rate(self, contender: str) -> float:
        return self.median(contender, "bus_gb_per_s")

    def rounds(self) -> str:
        return str(min(Counter(row.contender for row in self.rows).values()))

    def best(self, contenders: Sequence[str]) -> str:
        return max(contenders, key=self.rate)

    def figure(self, contender: str) -> str:
        if self.size > 1 << 20:
            return f"{self.rate(contender):.2f} GB/s"
        return f"{self.median(contender, 'microseconds'):.1f} µs"

    def ratio(self, peers: Sequence[str]) -> float:
        peer = self.best(peers)
        return self.median(peer, "microseconds") / self.median("weft", "microseconds")

    def line(self, title: str, peers: Sequence[str]) -> list[str]:
        peer = self.best(peers)
        beside = f"{self.figure(peer)} ({peer})"
        return [title, self.figure("weft"), beside, f"{self.ratio(peers):.2f}x", self.rounds()]


def sweep(rows: Sequence[Row], setup: str) -> list[Case]:
    sizes = {row.bytes for row in rows if (row.setup, row.op) == (setup, "allreduce")}
    return [Case(rows, setup, size) for size in sorted(sizes)]


def lines(rows: Sequence[Row]) -> Iterator[list[str]]:
    large, exchange = Case(rows, TWO, LARGE), Case(rows, TWO, LARGE, "alltoall")
    yield large.line("All-reduce, 128 MiB", TUNED_SOCKETS)
    yield large.line("The same, beside the default", [DEFAULT_SOCKET])
    for size in (1 << 20, 64 << 10):
        yield Case(rows, TWO, size).line(f"All-reduce, {size_text(size)}", SOCKETS)
    yield Case(rows, TWO, 8).line("All-reduce, 8 B", [DEFAULT_SOCKET])
    yield exchange.line("All-to-all, 128 MiB", TUNED_SOCKETS)
    if any(row.contender == "fastsocket" for row in exchange.rows):
        yield exchange.line("The same, beside nccl-fastsocket", ["fastsocket"])
    yield Case(rows, FOUR, LARGE).line("All-reduce, 128 MiB, 4 ranks", SOCKETS)
    for name, setup in (("2 ranks", TWO), ("4 ranks", FOUR), ("3 cores a rank", CONFINED)):
        worst = min(sweep(rows, setup), key=lambda case: case.ratio(SOCKETS))
        yield worst.line(f"Weft's worst size with {name}: {size_text(worst.size)}", SOCKETS)
    yield Case(rows, CONFINED, LARGE).line("All-reduce, 128 MiB, 3 cores a rank", SOCKETS)
    tuned = large.best(TUNED_SOCKETS)
    ours, theirs = (large.rate(n) / large.median(n, "cores_per_rank") for n in ("weft", tuned))
    beside = f"{theirs:.2f} GB ({tuned})"
    yield [
        "Bytes a CPU second, 128 MiB",
        f"{ours:.2f} GB",
        beside,
        f"{ours / theirs:.2f}x",
        large.rounds(),
    ]
    shaped = Case(rows, SHAPED, LARGE)
    wire, share = f"{SHAPED_PAYLOAD:.2f} GB/s (payload rate)", shaped.rate("weft") / SHAPED_PAYLOAD
    yield ["Shaped to 10 Gbit/s", shaped.figure("weft"), wire, f"{share:.2f}x", shaped.rounds()]
    yield Case(rows, UNEVEN, LARGE).line("Rails of 10 and 2.5 Gbit/s", [DEFAULT_SOCKET])


def table(rows: Sequence[Row]) -> str:
    body = markdown(["Case", "Weft", "Best peer", "Weft's speed", "Rounds"], list(lines(rows)))
    machines = "; ".join(sorted({row.machine for row in rows}))
    return f"{body}\n\nMachine: {machines}. Data: {describe(rows[0].data)}.\n"


def plot(rows: Sequence[Row], picture: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, setup in zip(figure.subplots(1, 2, sharey=True), (TWO, FOUR), strict=True):
        cases = sweep(rows, setup)
        sizes = [case.size for case in cases]
        for label, peers, colour in (
            ("over Socket as shipped", [DEFAULT_SOCKET], "#e69f00"),
            ("over the best Socket setting", SOCKETS, "#0072b2"),
        ):
            axes.plot(sizes, [case.ratio(peers) for case in cases], ".-", label=label, color=colour)
        axes.axhline(1, color="0.5", linewidth=0.8)
        axes.set(xscale="log", yscale="log", xlabel="All-reduce size")
        ticks = [8 << shift for shift in range(0, 27, 6)]
        axes.set_xticks(ticks, map(size_text, ticks))
        axes.set_yticks([1, 1.5, 2, 3, 5, 8], ["1x", "1.5x", "2x", "3x", "5x", "8x"])
        axes.minorticks_off()
        axes.set_title(setup.partition(",")[0], loc="left", fontweight="bold", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Weft's speed")
    figure.axes[0].legend(frameon=False, loc="upper left")
    with matplotlib.rc_context({"svg.hashsalt": "weft", "svg.fonttype": "none"}):
        figure.savefig(picture, metadata={"Date": None})


def of_one_data(rows: Sequence[Row]) -> list[Row]:
    """The rows of random data, or of small integers in a file from before the rig had that."""
    data = RANDOM if any(row.data == RANDOM for row in rows) else INTEGERS
    return [row for row in rows if row.data == data]


def report(results: Path, page: Path, picture: Path) -> None:
    rows = of_one_data(nccl_results.read(results))
    write_between(page, "speed table", table(rows))
    plot(rows, picture)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("results", "page", "picture"):
        parser.add_argument(argument, type=Path)
    options = parser.parse_args()
    try:
        report(options.results, options.page, options.picture)
    except (RigError, OSError) as error:
        sys.exit(f"speed_report: {error}")
