#!/usr/bin/env python3
"""Measures one connection of the shipped plugin beside iperf3, over a long path. It needs root."""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import rig_path  # noqa: F401
from delay_line import LongPath, distant_hosts
from nccl_options import exit_with, items, positive
from nccl_rig import ROOT, Environment, RigError, existing, run, start, tool, weft_library

SERVER = "10.77.0.2"
IPERF3_PORT, WEFT_PORT = 5201, 18600
TIMEOUT = 60

Command = Sequence[str | Path]


def measure(prefix: str, port: int, server: Command, client: Command, given: Environment) -> str:
    """What `client` prints."""
    near, far = (["ip", "netns", "exec", f"{prefix}{number}"] for number in range(2))
    with start([*far, *server], given) as serving:
        while not tool(*far, "ss", "-Hltn", f"sport = {port}"):
            if time.monotonic() > serving.since + TIMEOUT or serving.process.poll() is not None:
                raise RigError(f"{server[0]} does not listen:\n{serving.output(0)}")
            time.sleep(0.05)
        outcome = run([*near, *client], given, TIMEOUT)
    if outcome.failure:
        raise RigError(f"{client[0]}: {outcome.failure}\n{outcome.tail()}")
    # Warnings share the log with the report.
    warnings, brace, report = outcome.output.partition("{")
    print(warnings, end="", file=sys.stderr)
    return brace + report


def iperf3_rate(prefix: str, streams: int, options: argparse.Namespace) -> float:
    client = f"iperf3 --client {SERVER} --parallel {streams} --time {options.seconds} --omit 1 -J"
    report = measure(prefix, IPERF3_PORT, ["iperf3", "--server", "--one-off"], client.split(), {})
    return float(json.loads(report)["end"]["sum_received"]["bits_per_second"]) / 1e6


def weft_rate(prefix: str, streams: int, options: argparse.Namespace) -> float:
    program = existing(options.dist / "bin/weft", "run make")
    bench: Command = [program, "bench", "--plugin", weft_library(options.dist)]
    work = f"-b {options.size} -e {options.size} --depth {options.depth} --time {options.seconds}s"
    client = [*bench, *f"--connect {SERVER} --pattern one-way --rounds 1 --json {work}".split()]
    given = {"NCCL_SOCKET_IFNAME": "rail", "WEFT_TRANSPORT": "tcp"}
    given["WEFT_TCP_STREAMS"] = str(streams)
    report = measure(prefix, WEFT_PORT, [*bench, "--listen"], client, given)
    return float(json.loads(report)["results"][0]["one_way_gb_per_s"]) * 8e3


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
    print(f"{path}\n\n| Streams | Weft | iperf3 | Ratio |\n|---|---|---|---|")
    with distant_hosts(path) as settings:
        for streams in map(positive, options.streams):
            arguments = (settings["RANK_NETNS"], streams, options)
            rates = [
                (weft_rate(*arguments), iperf3_rate(*arguments)) for _ in range(options.rounds)
            ]
            weft, iperf3 = map(median, zip(*rates, strict=True))
            row = f"| {streams} | {weft:.0f} Mbit/s | {iperf3:.0f} Mbit/s | {weft / iperf3:.2f}x |"
            print(row, flush=True)
    return True


if __name__ == "__main__":
    exit_with(main)
