"""Runs `weft bench` or iperf3 between two test hosts, and reads its rate."""

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import rig_path  # noqa: F401
from nccl_rig import Environment, RigError, existing, run, start, tool, weft_library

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


def iperf3_rate(prefix: str, streams: int, seconds: int) -> float:
    """In Mbit/s of payload."""
    client = f"iperf3 --client {SERVER} --parallel {streams} --time {seconds} --omit 1 -J"
    report = measure(prefix, IPERF3_PORT, ["iperf3", "--server", "--one-off"], client.split(), {})
    return float(json.loads(report)["end"]["sum_received"]["bits_per_second"]) / 1e6


def weft_rate(prefix: str, dist: Path, work: str, settings: Environment) -> float:
    """In Mbit/s of payload, for a stream over TCP. `work` is more arguments of `weft bench`."""
    program = existing(dist / "bin/weft", "run make")
    bench: Command = [program, "bench", "--plugin", weft_library(dist)]
    client = [*bench, *f"--connect {SERVER} --pattern one-way --rounds 1 --json {work}".split()]
    # The two hosts share this machine's cores.
    given = {"NCCL_SOCKET_IFNAME": "rail", "WEFT_TRANSPORT": "tcp", "LOCAL_WORLD_SIZE": "2"}
    given |= settings
    report = measure(prefix, WEFT_PORT, [*bench, "--listen"], client, given)
    return float(json.loads(report)["results"][0]["one_way_gb_per_s"]) * 8e3
