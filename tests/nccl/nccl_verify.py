"""Checks Weft's results under real NCCL and PyTorch. Nothing is timed, so cases run at once."""

import fnmatch
import re
import secrets
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path

from nccl_rig import OPS, RIG_DIR, ROOT, Environment, Outcome, Rig, RigError, Started, start, tool

SIZES = [8, 1000, 65536, (1 << 20) + 48, 16 << 20]
PROTOCOLS = {
    f"{protocol.lower()}-{ranks}": (protocol, ranks)
    for ranks in (4, 2)
    for protocol in ("LL", "LL128", "Simple")
}
OLD_TABLES = {f"v{version}": version for version in range(6, 12)}
# What Weft does to the bytes on their way. A key turns compression off unless it is asked for.
CODINGS = ("compressed", "keyed", "keyed-compressed")
# The coding, protocol, ranks and data. Random data would not be compressed, and only small integers
# have exact sums on four ranks.
CODED = {
    "compressed-4": ("compressed", "Simple", 4, "integers"),
    "compressed-bf16": ("compressed", "Simple", 2, "bf16"),
} | {
    f"{coding}-{protocol.lower()}": (coding, protocol, 2, "bf16-in-fp32")
    for coding in CODINGS
    for protocol in ("LL", "LL128", "Simple")
}
# The data and ranks. Only the sums of small integers are exact, and only the others round.
COLLNET = {
    f"collnet-{name}-{ranks}": (data, ranks)
    for ranks in (4, 3, 2)
    for name, data in (("exact", "integers"), ("f32", "bf16-in-fp32"), ("bf16", "bf16"))
}
FORCE_COLLNET = {
    "NCCL_COLLNET_ENABLE": "1",
    "NCCL_ALGO": "allreduce:collnetchain",
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT,NET,TUNING",
}
TRAININGS = {"ddp": "", "ddp-compressed": "compressed", "ddp-keyed": "keyed"}
# The ranks and the twin. Only on two ranks is the order of a sum the same as over Socket.
SHARDED = {"fsdp-3": (3, None), "fsdp-2": (2, "fsdp-socket")}
# The slowest come first, so that the others fill in beside them.
CASES = [*SHARDED, *TRAININGS, *PROTOCOLS, *CODED, *COLLNET, "bare-name", *OLD_TABLES]


@dataclass(frozen=True)
class Job:
    name: str
    command: Sequence[str | Path]
    settings: Environment
    proof: str = r"all results correct"
    # What else it must print, to show that it ran as meant.
    signs: Sequence[str] = ()
    # The job whose proof must be the same.
    twin: str | None = None
    must_fail: bool = False
    # No other job may run beside it.
    needs_whole_gpu: bool = False
    # Acts on it while it runs, within a timeout, and returns what went wrong.
    director: Callable[[Started, float], str | None] | None = None

    def fault(self, outcome: Outcome) -> str | None:
        if outcome.failure and not self.must_fail:
            return outcome.failure
        absent = (text for text in (self.proof, *self.signs) if not re.search(text, outcome.output))
        return next((f"it did not print {text!r}" for text in absent), None)


def training(name: str, settings: Environment, twin: str | None = None) -> Job:
    train = [sys.executable, str(RIG_DIR / "torch_ranks.py"), "2"]
    return Job(name, train, settings, r"weights \w+", twin=twin)


def sharded(name: str, settings: Environment, ranks: int, twin: str | None = None) -> Job:
    train = [sys.executable, str(RIG_DIR / "fsdp_ranks.py"), str(ranks)]
    return Job(name, train, settings, r"weights \w+ and loss [\d.]+", twin=twin)


def select(cases: Sequence[str], patterns: Sequence[str]) -> list[str]:
    for pattern in patterns:
        if not fnmatch.filter(cases, pattern):
            raise RigError(f"no case matches {pattern}: choose from {', '.join(cases)}")
    return [case for case in cases if any(fnmatch.fnmatch(case, p) for p in patterns)]


def export_only(version: int, library: Path, folder: Path) -> Path:
    wrapper = folder / f"libnccl-net-v{version}.so"
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-I{ROOT / 'include'}"]
    defines = [f"-DVERSION={version}", f'-DPLUGIN="{library}"']
    tool("cc", *flags, *defines, "-o", wrapper, RIG_DIR / "one_table.c", "-ldl")
    return wrapper


def coding_settings(coding: str, folder: Path) -> Environment:
    settings = {"WEFT_COMPRESSION": "on"} if "compressed" in coding else {}
    if "keyed" in coding:
        key = folder / "key"
        key.touch(mode=0o600)
        key.write_text(f"{secrets.token_hex(32)}\n")
        settings["WEFT_KEY_FILE"] = str(key)
    return settings


def through_collnet(case: str, weft: Environment, rig: Rig) -> Job:
    data, ranks = COLLNET[case]
    settings = weft | FORCE_COLLNET | {"RANK_DATA": data, "RANK_UNTIMED": "1"}
    # NCCL goes on without CollNet if it cannot connect, so its log must show each size taking it.
    chosen = [rf"AllReduce: {size} Bytes -> Algo COLLNET_CHAIN" for size in SIZES]
    connected = [rf"\[{end}\] via COLLNET/" for end in ("send", "receive")]
    return Job(case, rig.command(ranks, OPS, SIZES), settings, signs=[*connected, *chosen])


def plan(case: str, launched: Environment, nccl: Path | None, folder: Path) -> Job:
    """`launched` is what `weft run` sets."""
    weft, library = dict(launched), Path(launched["NCCL_NET_PLUGIN"])
    if case in TRAININGS:
        return training(case, weft | coding_settings(TRAININGS[case], folder), "ddp-socket")
    if case in SHARDED:
        return sharded(case, weft, *SHARDED[case])
    if case in COLLNET:
        return through_collnet(case, weft, Rig.build(nccl))
    ranks = 2
    if case in PROTOCOLS:
        weft["NCCL_PROTO"], ranks = PROTOCOLS[case]
    elif case in CODED:
        coding, weft["NCCL_PROTO"], ranks, weft["RANK_DATA"] = CODED[case]
        weft |= coding_settings(coding, folder)
    elif case in OLD_TABLES:
        weft["NCCL_NET_PLUGIN"] = str(export_only(OLD_TABLES[case], library, folder))
    else:
        # As a user would set it up without `weft run`, so NCCL also unloads the library.
        weft = {"NCCL_NET": "weft", "NCCL_NET_PLUGIN": "weft"}
        weft["LD_LIBRARY_PATH"] = str(library.parent)
    return Job(case, Rig.build(nccl).command(ranks, OPS, SIZES), weft | {"RANK_UNTIMED": "1"})


def attempt(job: Job, extra: Environment, timeout: float) -> Outcome:
    # Four is the most ranks in a case, and keeps each worker pool to its share of the cores.
    settings = {"NCCL_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": "4"} | extra | job.settings
    paths = [source.get("LD_LIBRARY_PATH") for source in (job.settings, extra)]
    settings["LD_LIBRARY_PATH"] = ":".join(filter(None, paths))
    with start(job.command, settings) as started:
        fault = job.director(started, timeout) if job.director else None
        outcome = started.finish(0 if fault else timeout)
        return replace(outcome, failure=fault or outcome.failure)


def outcomes(
    jobs: Sequence[Job], extra: Environment, parallel: int, timeout: float
) -> Iterator[tuple[Job, Outcome]]:
    pool = ThreadPoolExecutor(parallel)
    try:
        sharing = (job for job in jobs if not job.needs_whole_gpu)
        running = {pool.submit(attempt, job, extra, timeout): job for job in sharing}
        for future in as_completed(running):
            yield running[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)
    yield from ((job, attempt(job, extra, timeout)) for job in jobs if job.needs_whole_gpu)


def run_jobs(jobs: Sequence[Job], extra: Environment, parallel: int, timeout: float) -> bool:
    proofs: dict[str, str] = {}
    width = max(len(job.name) for job in jobs)
    for job, outcome in outcomes(jobs, extra, parallel, timeout):
        if fault := job.fault(outcome):
            print(f"FAIL  {job.name:<{width}} {fault}\n{outcome.tail()}")
        else:
            proofs[job.name] = re.findall(job.proof, outcome.output)[0]
            print(f"ok    {job.name:<{width}} {outcome.seconds:5.1f} s  {proofs[job.name]}")
    for job in jobs:
        if job.twin and job.name in proofs and proofs[job.name] != proofs.get(job.twin):
            print(f"FAIL  {job.name:<{width}} its result does not match that of {job.twin}")
            del proofs[job.name]
    print(f"{len(proofs)} of {len(jobs)} runs passed")
    return len(proofs) == len(jobs)


def verify(
    weft: Environment,
    nccl: Path | None,
    patterns: Sequence[str],
    extra: Environment,
    parallel: int,
    timeout: float,
) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        cases = select(CASES, patterns)
        jobs = [plan(case, weft, nccl, Path(folder)) for case in cases]
        socket = {"NCCL_NET": "Socket"}
        twins = [training("ddp-socket", socket), sharded("fsdp-socket", socket, 2)]
        jobs[:0] = [twin for twin in twins if any(job.twin == twin.name for job in jobs)]
        return run_jobs(jobs, extra, parallel, timeout)
