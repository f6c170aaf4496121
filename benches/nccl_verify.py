"""Checks Weft's results under real NCCL and PyTorch. Nothing is timed, so cases run at once."""

import fnmatch
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from nccl_rig import BENCHES, ROOT, BenchError, Environment, Outcome, Rig, run, tool

OPS = ["allreduce", "alltoall"]
SIZES = [8, 1000, 65536, (1 << 20) + 48, 16 << 20]
PROTOCOLS = {
    f"{protocol.lower()}-{ranks}": (protocol, ranks)
    for ranks in (4, 2)
    for protocol in ("LL", "LL128", "Simple")
}
OLD_TABLES = {f"v{version}": version for version in range(6, 12)}
# The slowest come first, so that the others fill in beside them.
CASES = ["ddp", *PROTOCOLS, "bare-name", *OLD_TABLES]


@dataclass(frozen=True)
class Job:
    name: str
    command: Sequence[str | Path]
    settings: Environment
    proof: str = r"all results correct"


def select(patterns: Sequence[str]) -> list[str]:
    for pattern in patterns:
        if not fnmatch.filter(CASES, pattern):
            raise BenchError(f"no case matches {pattern}: choose from {', '.join(CASES)}")
    return [case for case in CASES if any(fnmatch.fnmatch(case, p) for p in patterns)]


def export_only(version: int, library: Path, folder: Path) -> Path:
    wrapper = folder / f"libnccl-net-v{version}.so"
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-I{ROOT / 'include'}"]
    defines = [f"-DVERSION={version}", f'-DPLUGIN="{library}"']
    tool("cc", *flags, *defines, "-o", wrapper, BENCHES / "one_table.c", "-ldl")
    return wrapper


def plan(case: str, library: Path, nccl: Path | None, folder: Path) -> list[Job]:
    # NCCL_NET turns a silent fallback into an error.
    weft = {"NCCL_NET": "weft", "NCCL_NET_PLUGIN": str(library)}
    if case == "ddp":
        train, digest = [sys.executable, str(BENCHES / "torch_ranks.py"), "2"], r"weights \w+"
        over_socket = Job("ddp-socket", train, {"NCCL_NET": "Socket"}, digest)
        return [Job(case, train, weft, digest), over_socket]
    ranks = 2
    if case in PROTOCOLS:
        weft["NCCL_PROTO"], ranks = PROTOCOLS[case]
    elif case in OLD_TABLES:
        weft["NCCL_NET_PLUGIN"] = str(export_only(OLD_TABLES[case], library, folder))
    else:
        weft["NCCL_NET_PLUGIN"] = "weft"
        weft["LD_LIBRARY_PATH"] = str(library.parent)
    return [Job(case, Rig.build(nccl).command(ranks, OPS, SIZES), weft | {"RANK_UNTIMED": "1"})]


def attempt(job: Job, extra: Environment, timeout: float) -> Outcome:
    # Four is the most ranks in a case, and keeps each worker pool to its share of the cores.
    settings = {"NCCL_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": "4"} | extra | job.settings
    paths = [source.get("LD_LIBRARY_PATH") for source in (job.settings, extra, os.environ)]
    settings["LD_LIBRARY_PATH"] = ":".join(filter(None, paths))
    return run(job.command, settings, timeout)


def verify(
    library: Path,
    nccl: Path | None,
    patterns: Sequence[str],
    extra: Environment,
    parallel: int,
    timeout: float,
) -> bool:
    proofs: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as folder:
        jobs = [job for case in select(patterns) for job in plan(case, library, nccl, Path(folder))]
        pool = ThreadPoolExecutor(parallel)
        try:
            running = {pool.submit(attempt, job, extra, timeout): job for job in jobs}
            for future in as_completed(running):
                job, outcome = running[future], future.result()
                proof = re.search(job.proof, outcome.output)
                if proof and not outcome.failure:
                    proofs[job.name] = proof[0]
                    print(f"ok    {job.name:<10} {outcome.seconds:5.1f} s  {proof[0]}")
                else:
                    print(f"FAIL  {job.name:<10} {outcome.failure or 'no result'}")
                    print(outcome.tail())
        finally:
            pool.shutdown(cancel_futures=True)
    if "ddp" in proofs and proofs["ddp"] != proofs.get("ddp-socket"):
        print("FAIL  ddp        its weights do not match a run over Socket")
        del proofs["ddp"]
    print(f"{len(proofs)} of {len(jobs)} runs passed")
    return len(proofs) == len(jobs)
