#!/usr/bin/env python3
"""Measures each kind of data over a shaped veth link, beside iperf3. It needs root, and no GPU."""

import argparse
from pathlib import Path
from statistics import median

import rig_path  # noqa: F401
from bench_pair import iperf3_rate, weft_rate
from nccl_options import exit_with, extra_settings, items, positive, settings
from nccl_results import markdown
from nccl_rig import ROOT, hosts

KINDS = "random,fp32,bf16,bf16-in-fp32,zeros"


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rate", type=positive, default=200, metavar="MBIT/S", help="default: %(default)s")
    add("--data", type=items, default=KINDS, help="of weft bench (default: %(default)s)")
    add("--size", default="1M", help="of Weft's messages (default: %(default)s)")
    add("--seconds", type=positive, default=3, help="of each measurement (default: %(default)s)")
    add("--rounds", type=positive, default=3, help="default: %(default)s")
    add("--env", type=settings, action="append", default=[], metavar="NAME=VALUE", help="for Weft")
    add("--dist", type=Path, default=ROOT / "dist", help="the build to measure")
    options = parser.parse_args()
    work = f"-b {options.size} -e {options.size} --time {options.seconds}s"
    link_rates: list[float] = []
    rates: dict[str, list[float]] = {data: [] for data in options.data}
    with hosts(2, [f"{options.rate}mbit"]) as network:
        prefix, extra = network["RANK_NETNS"], extra_settings(options)
        for _ in range(options.rounds):
            link_rates.append(iperf3_rate(prefix, 1, options.seconds))
            for data, found in rates.items():
                found.append(weft_rate(prefix, options.dist, f"{work} --data {data}", extra))
    link = median(link_rates)
    rows = [
        [data, f"{median(found):.0f} Mbit/s", f"{median(found) / link:.2f}x"]
        for data, found in rates.items()
    ]
    print(f"veth shaped to {options.rate} Mbit/s, over which iperf3 carries {link:.0f} Mbit/s\n")
    print(markdown(["Data", "Weft", "Over iperf3"], rows))
    return True


if __name__ == "__main__":
    exit_with(main)
