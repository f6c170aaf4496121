"""Measures contenders under real NCCL in interleaved rounds, so that drift hits all alike."""

import contextlib
import hashlib
import os
import platform
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import nccl_results
import rig_path  # noqa: F401
from delay_line import LongPath, distant_hosts
from nccl_data import Data
from nccl_nic import DELAY_US, software_nic
from nccl_results import DEFAULT_IB, DEFAULT_SOCKET, TUNED_SOCKETS, Row
from nccl_rig import Environment, Outcome, Rig, hosts, start, tool, workload

RESULT = re.compile(r"^(\w+) +(\d+) B +([\d.]+) us +([\d.]+) GB/s busbw +([\d.]+) cores/rank", re.M)

FOUR_CHANNELS = {
    "NCCL_SOCKET_NTHREADS": "1",
    "NCCL_NSOCKS_PERTHREAD": "1",
    "NCCL_MIN_NCHANNELS": "4",
}
TUNINGS = (
    {"NCCL_SOCKET_NTHREADS": "2", "NCCL_NSOCKS_PERTHREAD": "2"},
    FOUR_CHANNELS | {"NCCL_BUFFSIZE": "16777216"},
    FOUR_CHANNELS,
)
# NCCL crashes as it destroys a communicator whose ranks share a host and a process but not a copy
# of the library, on Socket too.
SHARED_HOST = {
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "RANK_NO_TEARDOWN": "1",
}


def standard_contenders(weft: Environment) -> dict[str, Environment]:
    socket = {"NCCL_NET": "Socket"}
    tuned = {name: socket | tuning for name, tuning in zip(TUNED_SOCKETS, TUNINGS, strict=True)}
    return {"weft": weft, DEFAULT_SOCKET: socket} | tuned


def rdma_contenders(weft: Environment) -> dict[str, Environment]:
    return {"weft": weft | {"WEFT_TRANSPORT": "verbs"}, DEFAULT_IB: {"NCCL_NET": "IB"}}


@dataclass(frozen=True)
class Setup:
    ranks: int
    # One rate a rail, or just "loopback".
    rails: Sequence[str]
    cores: int | None
    extra: Environment
    # In place of the rails, the Gbit/s of each port of the software NIC.
    ports: Sequence[float] = ()
    # In place of either.
    long_path: LongPath | None = None
    ranks_per_host: int = 1

    def __str__(self) -> str:
        limit = [f"{self.cores} cores a rank"] if self.cores else []
        extra = [nccl_results.settings_text(self.extra)] if self.extra else []
        network = f"rails: {' + '.join(self.rails)}"
        if self.ports:
            rates = " + ".join(f"{rate:g}" for rate in self.ports)
            network = f"software NIC: {rates} Gbit/s, {DELAY_US} µs"
        if self.long_path:
            network = str(self.long_path)
        sharing = [f"{self.ranks_per_host} a host"] if self.ranks_per_host > 1 else []
        return ", ".join([f"{self.ranks} ranks", *sharing, network, *limit, *extra])

    @contextlib.contextmanager
    def network(self) -> Iterator[Environment]:
        if self.long_path:
            with distant_hosts(self.long_path) as settings:
                yield settings | {"RANK_ITERATIONS": "4"}
        elif self.ports:
            with software_nic() as nic:
                yield nic.host(self.ports).settings | {"STAND_IN_SPIN_US": "2000"}
        elif list(self.rails) == ["loopback"]:
            yield {"NCCL_SOCKET_IFNAME": "lo"}
        else:
            with hosts(self.ranks // self.ranks_per_host, self.rails) as settings:
                yield settings

    def settings(self) -> Environment:
        # Ranks either have cores of their own, like hosts, or share them and say so, like torchrun.
        own = (
            {"RANK_CORES": str(self.cores)} if self.cores else {"LOCAL_WORLD_SIZE": str(self.ranks)}
        )
        if self.ranks_per_host > 1:
            own |= SHARED_HOST | {"RANK_PER_HOST": str(self.ranks_per_host)}
        return own | self.extra


@dataclass(frozen=True)
class Effort:
    """How much to measure each case."""

    rounds: int
    rounds_a_process: int
    # Of timed operations, in one round.
    milliseconds: int
    # The seconds after which a contender's turn counts as hung.
    timeout: float


@dataclass(frozen=True)
class Comparison:
    # All of this boot and setup, from earlier runs too.
    rows: list[Row]
    passed: bool


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:12]


def variant(settings: Environment) -> str:
    plugin = Path(settings.get("NCCL_NET_PLUGIN", ""))
    named = settings | ({"NCCL_NET_PLUGIN": digest(plugin)} if plugin.is_file() else {})
    return " ".join(f"{name}={value}" for name, value in sorted(named.items()))


def describe_machine(rig: Rig) -> str:
    gpu = tool("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").partition("\n")[0]
    cores = len(os.sched_getaffinity(0))
    return f"{gpu}, {cores} cores, Linux {platform.release()}, NCCL {rig.nccl_version()}"


def compare(
    rig: Rig,
    setup: Setup,
    data: Data,
    contenders: dict[str, Environment],
    ops: Sequence[str],
    sizes: Sequence[int],
    effort: Effort,
    results: Path,
) -> Comparison:
    """Appends whichever rows `results` lacks."""
    rounds, timeout = effort.rounds, effort.timeout
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    place = (describe_machine(rig), boot, str(setup), data.label)
    variants = {name: variant(settings) for name, settings in contenders.items()}
    results.parent.mkdir(parents=True, exist_ok=True)
    results.touch()
    rows = [
        row
        for row in nccl_results.read(results)
        if (row.machine, row.boot, row.setup, row.data) == place
        and row.variant == variants.get(row.contender, row.variant)
    ]
    failed: set[str] = set()

    def lacking(name: str, number: int) -> set[tuple[str, int]]:
        have = {(r.op, r.bytes) for r in rows if (r.contender, r.round) == (name, number)}
        return {(op, size) for op in ops for size in sizes} - have

    def fail(name: str, outcome: Outcome) -> None:
        failed.add(name)
        print(f"FAIL  {name}: {outcome.failure or 'results are missing'}\n{outcome.tail()}")

    def take_turns(numbers: range, network: Environment, stack: contextlib.ExitStack) -> None:
        # Loading NCCL takes longer than most rounds, so all load once, before any is timed.
        command = rig.command(setup.ranks, ops, sizes)
        turns = {"RANK_TURNS": "1", "RANK_MILLISECONDS": str(effort.milliseconds)}
        common = network | turns | setup.settings() | data.settings
        since = time.monotonic()
        rigs = {
            name: stack.enter_context(start(command, common | settings))
            for name, settings in contenders.items()
            if name not in failed and any(lacking(name, number) for number in numbers)
        }
        for name, started in rigs.items():
            if (outcome := started.await_text("loaded in", timeout)).failure:
                fail(name, outcome)
        if rigs:
            print(f"{setup}: loaded in {time.monotonic() - since:.1f} s")
        for number in numbers:
            names = list(contenders)
            turn = number % len(names)
            for name in names[turn:] + names[:turn]:
                if name in failed or not (missing := lacking(name, number)):
                    continue
                work = workload(sorted({op for op, _ in missing}), sorted({n for _, n in missing}))
                outcome = rigs[name].ask(" ".join(work), "all results correct", timeout)
                for op, size, *figures in RESULT.findall(outcome.output):
                    if (op, int(size)) in missing:
                        missing.remove((op, int(size)))
                        microseconds, rate, cores = map(float, figures)
                        who = (*place, name, variants[name], number)
                        rows.append(Row(*who, op, int(size), microseconds, rate, cores))
                        nccl_results.append(results, rows[-1])
                print(f"round {number + 1} of {rounds}, {name}: {outcome.seconds:.1f} s")
                if outcome.failure or missing:
                    fail(name, outcome)
        # A plugin can still crash or hang as NCCL unloads it.
        with ThreadPoolExecutor() as pool:
            ends = {n: pool.submit(rigs[n].finish, timeout) for n in rigs if n not in failed}
        for name, end in ends.items():
            if end.result().failure:
                fail(name, end.result())

    with setup.network() as network:
        for first in range(0, rounds, effort.rounds_a_process):
            with contextlib.ExitStack() as stack:
                take_turns(range(rounds)[first : first + effort.rounds_a_process], network, stack)
    if failed:
        print(f"Failed, and left out of any later rounds: {', '.join(sorted(failed))}")
    return Comparison(rows, not failed)
