"""Checks Weft's verbs transport under real NCCL and PyTorch, on the software NIC."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nccl_nic import SoftwareNic, software_nic
from nccl_outage import Outage
from nccl_rig import OPS, Environment, Rig
from nccl_verify import SIZES, Job, run_jobs, select, training

# Two ports, so that messages are striped and a flush must pass through both.
RATES = (100, 100)
# The card has no place in the PCI tree, and NCCL trusts recent GPUs to need no flush.
GPUDIRECT = {"NCCL_NET_GDR_LEVEL": "SYS", "NCCL_NET_FORCE_FLUSH": "1"}
# A GPU polls LL's flags with no flush. LL128 needs whole lines too, which no CUDA copy promises.
PROTOCOLS = {
    "host": ("LL", "LL128", "Simple"),
    "dmabuf": ("LL", "Simple"),
    "peermem": ("LL", "Simple"),
}
COLLECTIVES = {
    f"{memory}-{protocol.lower()}-{ranks}": (memory, protocol, ranks)
    for ranks in (4, 2)
    for memory, protocols in PROTOCOLS.items()
    for protocol in protocols
}
TRAININGS = ["ddp-host", "ddp-dmabuf", "ddp-host-unplugged", "ddp-dmabuf-unplugged"]
# These check the NIC: NCCL's own transport runs on it, and a missing flush shows.
CONTROLS = ["ib-host", "ib-dmabuf", "no-flush"]
# GPU memory crosses TCP: while a host's only NIC is out, or to a host that has none. Such a host
# never gets a write from the NIC, so LL128 can run.
FALLBACKS = [
    *(f"outage-{load}" for load in ("ll", "simple", "ddp")),
    *(f"mixed-{load}" for load in ("ll", "ll128", "simple", "ddp")),
]
CASES = [*TRAININGS, *COLLECTIVES, *FALLBACKS, *CONTROLS]


def on_memory(job: Job, memory: str, protocol: str) -> Job:
    settings = job.settings | {"NCCL_PROTO": protocol}
    if memory == "host":
        return replace(job, settings=settings)
    # The NIC has this one way to register GPU memory, and NCCL's log says whether it used any.
    modes = f"{memory} ordered" if protocol == "LL" else memory
    settings |= GPUDIRECT | {"STAND_IN_GPU": modes, "NCCL_DEBUG": "INFO"}
    signs = [rf"\[{end}\] via NET/.*GDRDMA" for end in ("send", "receive")]
    return replace(job, settings=settings, signs=[*job.signs, *signs])


def under(rig: Rig, job: Job) -> Job:
    """PyTorch takes the NCCL that is loaded already."""
    settings = job.settings | {"LD_PRELOAD": str(rig.nccl), "NCCL_DEBUG": "INFO"}
    return replace(job, settings=settings, signs=[*job.signs, f"NCCL version {rig.nccl_version()}"])


def plan_fallback(case: str, library: Path, rig: Rig, nic: SoftwareNic) -> Job:
    kind, load = case.split("-")
    host = nic.host(RATES[:1])
    settings = host.settings | {"NCCL_NET": "weft", "NCCL_NET_PLUGIN": str(library)}
    if load == "ddp":
        # How long a loop trains is not fixed, so it checks each step instead.
        twin = "ddp-socket" if kind == "mixed" else None
        job = under(rig, training(case, settings | {"STAND_IN_OWN_CONTEXT": "1"}, twin))
    else:
        ops, sizes = (OPS, SIZES) if kind == "mixed" else (["allreduce"], [4 << 20])
        job = Job(case, rig.command(2, ops, sizes), settings | {"RANK_UNTIMED": "1"})
    job = on_memory(job, "dmabuf", {"ll": "LL", "ll128": "LL128"}.get(load, "Simple"))
    job = replace(job, signs=[*job.signs, "reached by copies"], needs_whole_gpu=True)
    if kind == "mixed":
        job.settings["RANK_WITHOUT_RDMA"] = "1"
        return replace(job, signs=[*job.signs, "such peers are reached over tcp"])
    outage = Outage(host.state_file(0), host.sysfs.parent)
    job.settings["RANK_LOOP"] = str(outage.folder)
    return replace(job, director=outage.direct)


def plan(case: str, library: Path, rig: Rig, nic: SoftwareNic) -> Job:
    if case in FALLBACKS:
        return plan_fallback(case, library, rig, nic)
    host = nic.host(RATES)
    weft = {"NCCL_NET": "weft", "NCCL_NET_PLUGIN": str(library), "WEFT_TRANSPORT": "verbs"}

    def collectives(settings: Environment, memory: str, protocol: str, ranks: int) -> Job:
        job = Job(case, rig.command(ranks, OPS, SIZES), host.settings | settings)
        job.settings["RANK_UNTIMED"] = "1"
        # Each copy of the NIC's waits for its process's turn on the GPU. Beside other jobs it would
        # answer so late that links are given up.
        return replace(on_memory(job, memory, protocol), needs_whole_gpu=memory != "host")

    if case in COLLECTIVES:
        return collectives(weft, *COLLECTIVES[case])
    if case == "no-flush":
        job = collectives(weft | {"NCCL_GDR_FLUSH_DISABLE": "1"}, "dmabuf", "Simple", 2)
        return replace(job, proof=r"WRONG: .*", must_fail=True)
    memory = case.split("-")[1]
    if case in CONTROLS:
        return collectives({"NCCL_NET": "IB"}, memory, "Simple", 2)
    job = training(case, host.settings | weft | {"STAND_IN_OWN_CONTEXT": "1"}, "ddp-socket")
    if case.endswith("unplugged"):
        job.settings["RANK_UNPLUG"] = str(host.state_file(0))
        job = replace(job, signs=["no data was lost"])
    return under(rig, on_memory(job, memory, "Simple"))


def verify(
    library: Path,
    rigs: Sequence[Rig],
    patterns: Sequence[str],
    extra: Environment,
    parallel: int,
    timeout: float,
) -> bool:
    cases, passed = select(CASES, patterns), True
    with software_nic() as nic:
        for rig in rigs:
            print(f"NCCL {rig.nccl_version()}")
            jobs = [plan(case, library, rig, nic) for case in cases]
            if any(job.twin for job in jobs):
                jobs.insert(0, under(rig, training("ddp-socket", {"NCCL_NET": "Socket"})))
            passed &= run_jobs(jobs, extra, parallel, timeout)
    return passed
