"""Takes one of two rails down and brings it back, under an all-reduce loop and under DDP.

A workload is directed through the folder that RANK_LOOP names. It makes the file `steps` when it is
ready, waits for the file `go`, and until the file `stop` exists appends the monotonic time of each
step that it has checked. So both workloads can start up at once, and then take turns.
"""

import contextlib
import itertools
import json
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import rig_path  # noqa: F401
from nccl_compare import describe_machine
from nccl_rig import RIG_DIR, Environment, Rig, Started, enter_host, hosts, start, tool

FORMAT = 1
RAILS = ("rail0", "rail1")
# The first rail also carries NCCL's bootstrap and Weft's acknowledgements.
VICTIM = RAILS[0]
ALLREDUCE_BYTES = 8 << 20
SAMPLE_SECONDS, HEALTHY_SECONDS, OUTAGE_SECONDS = 0.1, 2.0, 3.0
LONGEST_RETURN_SECONDS = 10.0
# Far more than probes and greetings account for.
TRAFFIC_BYTES = 1 << 20


@dataclass(frozen=True)
class Sample:
    time: float
    # What has arrived through each rail of the first host.
    received: dict[str, int]


@dataclass(frozen=True)
class Workload:
    name: str
    started: Started
    folder: Path
    # What it prints last, if every check held.
    proof: str

    def is_running(self) -> bool:
        return self.started.process.poll() is None

    def await_ready(self, deadline: float) -> bool:
        while not (ready := (self.folder / "steps").exists()):
            if not self.is_running() or time.monotonic() > deadline:
                break
            time.sleep(0.02)
        return ready


@dataclass(frozen=True)
class Trace:
    samples: list[Sample]
    # The rail was down from the first of these times to the second, at least.
    down: float
    up: float
    steps: list[float]

    def carried(self, rail: str, since: float, until: float) -> int:
        counts = [s.received[rail] for s in self.samples if since <= s.time <= until]
        return counts[-1] - counts[0] if counts else 0

    def phases(self) -> dict[str, tuple[float, float]]:
        first, last = self.samples[0].time, self.samples[-1].time
        return {
            "before": (first, self.down),
            "during": (self.down, self.up),
            "after": (self.up, last),
        }

    def steps_within(self, since: float, until: float) -> int:
        """The steps that both began and ended in that time."""
        return sum(since <= a and b <= until for a, b in itertools.pairwise(self.steps))

    def doubts(self) -> Iterator[str]:
        """Why this run would not show a failover, though its results were correct."""
        for phase, span in self.phases().items():
            if not self.steps_within(*span):
                yield f"no whole step ran {phase} the outage"
            for rail in RAILS:
                carried = self.carried(rail, *span)
                if (carried >= TRAFFIC_BYTES) == (phase == "during" and rail == VICTIM):
                    yield f"{rail} carried {carried} bytes {phase} the outage"

    def longest_step(self) -> float:
        return max(b - a for a, b in itertools.pairwise(self.steps))

    def return_seconds(self) -> float:
        times = (sample.time for sample in self.samples)
        return next(t for t in times if self.carried(VICTIM, self.up, t) >= TRAFFIC_BYTES) - self.up

    def record(self) -> dict[str, object]:
        origin, pairs = self.samples[0].time, list(itertools.pairwise(self.samples))

        def rate(rail: str, a: Sample, b: Sample) -> float:
            return round((b.received[rail] - a.received[rail]) * 8e-9 / (b.time - a.time), 3)

        return {
            "down": round(self.down - origin, 3),
            "up": round(self.up - origin, 3),
            "steps": {phase: self.steps_within(*span) for phase, span in self.phases().items()},
            "longest_step_seconds": round(self.longest_step(), 3),
            "return_seconds": round(self.return_seconds(), 3),
            # Each rate is the mean over the interval that ends at its time.
            "seconds": [round(b.time - origin, 3) for _, b in pairs],
            "gbit_per_s": {rail: [rate(rail, a, b) for a, b in pairs] for rail in RAILS},
        }


@contextlib.contextmanager
def counters(host: str) -> Iterator[Callable[[], Sample]]:
    """Yields a reader of the interface counters of `host`."""

    def read() -> Sample:
        table = Path("/proc/thread-self/net/dev").read_text()
        rows = re.findall(r"^\s*(\S+):\s*(\d+)", table, re.MULTILINE)
        return Sample(time.monotonic(), {name: int(count) for name, count in rows})

    with ThreadPoolExecutor(1) as visitor:
        visitor.submit(enter_host, host).result()
        yield lambda: visitor.submit(read).result()


def disturb(workload: Workload, host: str) -> tuple[list[Sample], float, float]:
    """Lets a workload run through one outage. Returns the samples, and when the outage was."""
    with counters(host) as sample:
        samples = [sample()]

        def watch(seconds: float, until: Callable[[], bool] = lambda: False) -> None:
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline and workload.is_running() and not until():
                time.sleep(SAMPLE_SECONDS)
                samples.append(sample())

        (workload.folder / "go").touch()
        watch(HEALTHY_SECONDS)
        tool("ip", "-n", host, "link", "set", VICTIM, "down")
        down = time.monotonic()
        watch(OUTAGE_SECONDS)
        up, enough = time.monotonic(), samples[-1].received[VICTIM] + 2 * TRAFFIC_BYTES
        tool("ip", "-n", host, "link", "set", VICTIM, "up")
        watch(LONGEST_RETURN_SECONDS, until=lambda: samples[-1].received[VICTIM] >= enough)
        watch(HEALTHY_SECONDS)
        (workload.folder / "stop").touch()
    return samples, down, up


def attempt(workload: Workload, host: str, timeout: float) -> Trace | None:
    """Runs and judges one workload."""
    disturbance = disturb(workload, host) if workload.await_ready(0) else None
    outcome = workload.started.finish(timeout if disturbance else 0)
    proof = re.search(workload.proof, outcome.output)
    if outcome.failure or not proof or not disturbance:
        problems = [outcome.failure or "no result"] if disturbance else ["it never became ready"]
    else:
        steps = [float(line) for line in (workload.folder / "steps").read_text().split()]
        trace = Trace(*disturbance, steps)
        if not (problems := list(trace.doubts())):
            counts = (f"{trace.steps_within(*at)} {when}" for when, at in trace.phases().items())
            print(
                f"ok    {workload.name:<10} {proof[0]}\n"
                f"      checked steps: {', '.join(counts)} the outage; the longest took "
                f"{trace.longest_step():.2f} s; {VICTIM} carried traffic "
                f"{trace.return_seconds():.2f} s after its return"
            )
            return trace
    print(f"FAIL  {workload.name:<10} {'; '.join(problems)}\n{outcome.tail()}")
    return None


def failover(
    library: Path, nccl: Path | None, rate: str, extra: Environment, path: Path, timeout: float
) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        placed = stack.enter_context(hosts(2, [rate] * len(RAILS)))
        weft = {"NCCL_NET": "weft", "NCCL_NET_PLUGIN": str(library), "LOCAL_WORLD_SIZE": "2"}

        def launch(name: str, command: Sequence[str | Path], proof: str) -> Workload:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            settings = placed | weft | extra | {"RANK_LOOP": folder}
            return Workload(
                name, stack.enter_context(start(command, settings)), Path(folder), proof
            )

        # PyTorch loads while the rig compiles.
        ddp = launch("ddp", [sys.executable, RIG_DIR / "torch_ranks.py", "2"], r"weights \w+")
        rig = Rig.build(nccl)
        command = rig.command(2, ["allreduce"], [ALLREDUCE_BYTES])
        workloads = [launch("allreduce", command, "all results correct"), ddp]
        # One that is still starting would show in the other's trace.
        deadline = time.monotonic() + timeout
        for workload in workloads:
            workload.await_ready(deadline)
        traces = {w.name: attempt(w, f"{placed['RANK_NETNS']}0", timeout) for w in workloads}
    runs = {name: trace.record() for name, trace in traces.items() if trace}
    if runs:
        setup = {"machine": describe_machine(rig), "rate": rate, "settings": extra, "lost": VICTIM}
        path.write_text(json.dumps({"format": FORMAT, **setup, "runs": runs}) + "\n")
        print(f"wrote {path}")
    return len(runs) == len(workloads)
