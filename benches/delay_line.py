"""Two test hosts with a long path between them, for kernels that have no netem.

A process copies frames between two tap devices. They hand it whole bursts of up to 64 KiB, as they
would a NIC that segments, so it takes about 4,000 frames a second for each Gbit/s.
"""

import contextlib
import fcntl
import multiprocessing
import os
import select
import struct
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import rig_path  # noqa: F401
from nccl_rig import Environment, enter_host, hosts, tool

TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
TAP_WITH_OFFLOAD_HEADER = 0x0002 | 0x1000 | 0x4000
CHECKSUMS_AND_SEGMENTATION = 0x1 | 0x2 | 0x4
LONGEST_FRAME = 1 << 17


@dataclass(frozen=True)
class LongPath:
    round_trip_ms: float
    mbit_per_s: float

    def __str__(self) -> str:
        return f"{self.mbit_per_s:g} Mbit/s, {self.round_trip_ms:g} ms round trip"


@dataclass
class Direction:
    """A bottleneck that queues one round trip's worth and drops the rest, and then the delay."""

    source: int
    sink: int
    path: LongPath
    busy_until: float = 0.0
    frames: deque[tuple[float, bytes]] = field(default_factory=deque)

    def take(self, now: float) -> None:
        frame = os.read(self.source, LONGEST_FRAME)
        round_trip = self.path.round_trip_ms / 1e3
        if self.busy_until <= now + round_trip:
            self.busy_until = max(self.busy_until, now) + len(frame) * 8e-6 / self.path.mbit_per_s
            self.frames.append((self.busy_until + round_trip / 2, frame))

    def deliver(self, now: float) -> float:
        """Returns the time until the next frame is due."""
        while self.frames and self.frames[0][0] <= now:
            os.write(self.sink, self.frames.popleft()[1])
        return self.frames[0][0] - now if self.frames else 1.0


def relay(taps: list[int], path: LongPath, parent: int) -> None:
    # The programs under test poll, and their turns on a core would add to the delay. Where the
    # priority is refused, the machine needs a core to spare.
    with contextlib.suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    directions = {source: Direction(source, sink, path) for source, sink in (taps, taps[::-1])}
    while os.getppid() == parent:
        pause = min(direction.deliver(time.monotonic()) for direction in directions.values())
        for tap in select.select(taps, [], [], pause)[0]:
            directions[tap].take(time.monotonic())


def replace_rail(host: str, address: str) -> int:
    """Gives `host` a tap device for its rail, and returns the far side."""
    with open("/proc/thread-self/ns/net") as home:
        enter_host(host)
        try:
            tap = os.open("/dev/net/tun", os.O_RDWR)
        finally:
            enter_host(f"/proc/self/fd/{home.fileno()}")
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", b"rail0", TAP_WITH_OFFLOAD_HEADER))
    fcntl.ioctl(tap, TUNSETOFFLOAD, CHECKSUMS_AND_SEGMENTATION)
    tool("ip", "-n", host, "address", "add", address, "dev", "rail0")
    tool("ip", "-n", host, "link", "set", "rail0", "txqueuelen", "10000", "up")
    return tap


@contextlib.contextmanager
def distant_hosts(path: LongPath) -> Iterator[Environment]:
    """As `hosts`, for two hosts and one rail."""
    with hosts(2, []) as settings, contextlib.ExitStack() as stack:
        names = [f"{settings['RANK_NETNS']}{number}" for number in range(2)]
        tool("ip", "-n", names[0], "link", "delete", "rail0")
        taps = [replace_rail(name, f"10.77.0.{at}/24") for at, name in enumerate(names, 1)]
        for tap in taps:
            stack.callback(os.close, tap)
        arguments = (taps, path, os.getpid())
        process = multiprocessing.get_context("fork").Process(target=relay, args=arguments)
        process.start()
        stack.callback(process.join)
        stack.callback(process.kill)
        yield settings
