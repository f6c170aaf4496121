"""Measures Weft beside fi_pingpong and ucx_perftest over loopback, in interleaved rounds."""

import argparse
import json
import os
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

DIST = Path(__file__).resolve().parent.parent / "dist"
MIB = 1 << 20
LOOPBACK = {"NCCL_SOCKET_IFNAME": "=lo", "UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp"}


def output(command: Sequence[object], **settings: str) -> str:
    environment = os.environ | LOOPBACK | settings
    words = [str(word) for word in command]
    return subprocess.check_output(words, env=environment, text=True, timeout=60)


def against_server(
    server: Callable[[int], list[object]], client: Callable[[int], list[object]]
) -> str:
    """Runs both on one free port, and returns the client's last line."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [str(word) for word in server(port)]
    with subprocess.Popen(words, env=os.environ | LOOPBACK, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not output(["ss", "-Hltn", f"sport = {port}"]):
                time.sleep(0.02)
            return output(client(port)).strip().splitlines()[-1]
        finally:
            process.kill()


def fi_pingpong(provider: str, size: int, count: int) -> float:
    """The mean time of one way, in microseconds."""
    common: list[object] = ["fi_pingpong", "-p", provider, "-d", "lo", "-e", "rdm", "-m", "tagged"]
    common += ["-S", size, "-I", count]
    line = against_server(lambda p: [*common, "-B", p], lambda p: [*common, "-P", p, "127.0.0.1"])
    return float(line.split()[-2])


def ucx_perftest(test: str, size: int, count: int, *more: str) -> float:
    """Microseconds a message: the median of one way for `tag_lat`, and the mean for `tag_bw`."""
    options = ["127.0.0.1", "-t", test, "-s", size, "-n", count, "-w", count // 10, "-f", "-v"]
    options += [*more, *(["-O", 8] if test == "tag_bw" else [])]
    line = against_server(
        lambda port: ["ucx_perftest", "-p", port],
        lambda port: ["ucx_perftest", "-p", port, *options],
    )
    return float(line.split(",")[1 if test == "tag_lat" else 3])


def weft(pattern: str, size: int, **settings: str) -> float:
    """Microseconds a message: the median of one way for a ping-pong, and the mean for a stream."""
    command = [DIST / "bin/weft", "--json", "bench", "--plugin", DIST / "lib/libnccl-net-weft.so"]
    options = ["--pattern", pattern, "-b", size, "-e", size, "--rounds", 1, "--time", "250ms"]
    # The peers' ping-pongs reuse one buffer.
    options += ["--depth", 1] if pattern == "ping-pong" else []
    [row] = json.loads(output([*command, *options], **settings))["results"]
    return float(row["latency_p50_us"] or 1e6 / row["messages_per_s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--provider", default="tcp;ofi_rxm", help="default: %(default)s")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=5, metavar="N")
    options = parser.parse_args()
    fabric = partial(weft, WEFT_TRANSPORT="libfabric", FI_PROVIDER=options.provider)
    ucx, theirs = partial(weft, WEFT_TRANSPORT="ucx"), partial(fi_pingpong, options.provider)
    pairs: dict[str, tuple[Callable[[], float], Callable[[], float]]] = {
        "fi_pingpong, 8 B": (lambda: fabric("ping-pong", 8), lambda: theirs(8, 15_000)),
        "fi_pingpong, 1 MiB": (lambda: fabric("ping-pong", MIB), lambda: theirs(MIB, 500)),
        "ucx_perftest tag_lat, 8 B": (
            lambda: ucx("ping-pong", 8),
            lambda: ucx_perftest("tag_lat", 8, 15_000),
        ),
        "ucx_perftest tag_lat, 1 MiB": (
            lambda: ucx("ping-pong", MIB),
            lambda: ucx_perftest("tag_lat", MIB, 500),
        ),
        "ucx_perftest tag_bw, 1 MiB": (
            lambda: ucx("one-way", MIB),
            lambda: ucx_perftest("tag_bw", MIB, 1000),
        ),
        # Weft always asks UCX to handle a failed peer, which is what -e does.
        "ucx_perftest -e tag_lat, 1 MiB": (
            lambda: ucx("ping-pong", MIB),
            lambda: ucx_perftest("tag_lat", MIB, 500, "-e"),
        ),
        "ucx_perftest -e tag_bw, 1 MiB": (
            lambda: ucx("one-way", MIB),
            lambda: ucx_perftest("tag_bw", MIB, 1000, "-e"),
        ),
    }
    print("| Peer and pattern | Weft, us | Peer, us | Speed ratio (range) |\n|---|---|---|---|")
    for name, (ours, peer) in pairs.items():
        rounds = [(ours(), peer()) for _ in range(options.rounds)]
        us, them = (statistics.median(side) for side in zip(*rounds, strict=True))
        ratios = sorted(them / us for us, them in rounds)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"| {name} | {us:.1f} | {them:.1f} | {them / us:.2f} ({spread}) |", flush=True)


if __name__ == "__main__":
    main()
