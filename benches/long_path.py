#!/usr/bin/env python3
"""Measures one connection of the shipped plugin beside iperf3, over a long path. It needs root."""

import argparse
from pathlib import Path
from statistics import median

import rig_path  # noqa: F401
from bench_pair import iperf3_rate, weft_rate
from delay_line import LongPath, distant_hosts
from nccl_options import exit_with, items, positive
from nccl_rig import ROOT


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--round-trip", type=positive, default=20, metavar="MS", help="default: %(default)s")
    add("--rate", type=positive, default=500, metavar="MBIT/S", help="default: %(default)s")
    add("--streams", type=items, default="1,4,8", help="of both programs (default: %(default)s)")
    add("--size", default="1M", help="of Weft's messages (default: %(default)s)")
    add("--depth", type=positive, default=8, help="messages in flight (default: %(default)s)")
    add("--seconds", type=positive, default=4, help="of each measurement (default: %(default)s)")
    add("--rounds", type=positive, default=3, help="default: %(default)s")
    add("--dist", type=Path, default=ROOT / "dist", help="the build to measure")
    options = parser.parse_args()
    path = LongPath(options.round_trip, options.rate)
    work = f"-b {options.size} -e {options.size} --depth {options.depth} --time {options.seconds}s"
    print(f"{path}; random data\n\n| Streams | Weft | iperf3 | Ratio |\n|---|---|---|---|")
    with distant_hosts(path) as settings:
        prefix = settings["RANK_NETNS"]
        for streams in map(positive, options.streams):
            given = {"WEFT_TCP_STREAMS": str(streams)}
            rates = [
                (
                    weft_rate(prefix, options.dist, work, given),
                    iperf3_rate(prefix, streams, options.seconds),
                )
                for _ in range(options.rounds)
            ]
            weft, iperf3 = map(median, zip(*rates, strict=True))
            row = f"| {streams} | {weft:.0f} Mbit/s | {iperf3:.0f} Mbit/s | {weft / iperf3:.2f}x |"
            print(row, flush=True)
    return True


if __name__ == "__main__":
    exit_with(main)
