"""Compares `weft collective` with Open MPI and Gloo.

Two ranks sum floats in place over TCP on loopback. Each round runs every contender once, and the
figures are medians over the rounds. It needs mpicc and PyTorch.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
# The calls to time at each size.
ITERATIONS = {8: 10_000, 1 << 20: 400, 128 << 20: 8}
# Gloo takes far longer over a small call.
GLOO_MOST = 100

# The device, the bytes and the microseconds of one call.
Sample = tuple[str, int, float]


def output(*command: object) -> str:
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    words = [str(word) for word in command]
    done = subprocess.run(
        words, env=environment, input="", capture_output=True, text=True, timeout=300
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def weft(program: Path, cases: list[tuple[str, int]]) -> Iterator[Sample]:
    for device, size in cases:
        count = ITERATIONS[size]
        options = f"--device {device} -b {size} -e {size} -n {count} -w {count // 4} --json"
        command = f"collective all-reduce --ranks 2 --transport tcp {options}".split()
        row = json.loads(output(program, *command))["results"][0]
        yield device, size, row["in_place"]["time_us"]


def open_mpi(program: Path) -> Iterator[Sample]:
    over_tcp = "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo"
    launch = f"mpirun --allow-run-as-root -n 2 {over_tcp}".split()
    sizes = [f"{size}:{count}" for size, count in ITERATIONS.items()]
    for line in output(*launch, program, *sizes).splitlines():
        size, time = line.split()
        yield "cpu", int(size), float(time)


def gloo(cases: list[tuple[str, int]]) -> Iterator[Sample]:
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    sizes = [f"{device}:{size}:{min(ITERATIONS[size], GLOO_MOST)}" for device, size in cases]
    for line in output(sys.executable, *launch, HERE / "collective_gloo.py", *sizes).splitlines():
        if line.startswith(("cpu ", "cuda ")):
            device, size, time = line.split()
            yield device, int(size), float(time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weft", type=Path, default=HERE.parent / "dist/bin/weft")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cuda", action="store_true", help="also measure 128 MiB on a GPU")
    args = parser.parse_args()
    cases = [("cpu", size) for size in ITERATIONS]
    cases += [("cuda", max(ITERATIONS))] if args.cuda else []

    times: dict[tuple[str, int], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder:
        mpi = Path(folder) / "collective_mpi"
        output("mpicc", "-O2", "-Wall", "-Werror", "-o", mpi, HERE / "collective_mpi.c")
        for _ in range(args.rounds):
            runs = {"Weft": weft(args.weft, cases), "Open MPI": open_mpi(mpi), "Gloo": gloo(cases)}
            for name, samples in runs.items():
                for device, size, time in samples:
                    times[device, size][name].append(time)
                    print(f"{name}, {device}, {size} B: {time:.1f} us", file=sys.stderr)

    for (device, size), contenders in times.items():
        medians = {name: statistics.median(samples) for name, samples in contenders.items()}
        best_peer = min(time for name, time in medians.items() if name != "Weft")
        print(f"{device}, {size} B: Weft is {best_peer / medians['Weft']:.2f}x the better peer")
        for name, time in medians.items():
            spread = f"{min(contenders[name]):.1f} to {max(contenders[name]):.1f}"
            print(f"  {name:<8} {time:10.1f} us {size / time / 1e3:6.2f} GB/s  ({spread} us)")


if __name__ == "__main__":
    main()
