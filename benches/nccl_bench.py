#!/usr/bin/env python3
"""Measures Weft under real NCCL, on a machine with one GPU and nvcc."""

import argparse
import os
import re
from pathlib import Path

import nccl_results
import rig_path  # noqa: F401
from delay_line import LongPath
from gpt_sizes import Sizes
from nccl_compare import Setup, compare, rdma_contenders, standard_contenders
from nccl_data import KINDS, RANDOM, data
from nccl_failover import failover
from nccl_options import common_options, exit_with, extra_settings, items, positive, settings
from nccl_results import TUNED_SOCKETS
from nccl_rig import OPS, ROOT, Environment, Rig, RigError, existing, find_nccl, weft_library
from nccl_train import train

RESULTS = ROOT / "target/benches/results.jsonl"
TRACE = ROOT / "target/benches/failover.json"
SWEEP = [8 << shift for shift in range(0, 27, 2)]


def rates(text: str) -> list[float]:
    if not all(re.fullmatch(r"\d+(\.\d+)?", item) and float(item) for item in items(text)):
        raise argparse.ArgumentTypeError(f"{text} is not a list of Gbit/s, such as 20,20,20,5")
    return [float(item) for item in items(text)]


def long_path(text: str) -> LongPath:
    if not (parts := re.fullmatch(r"([1-9]\d*)ms,([1-9]\d*)mbit", text)):
        raise argparse.ArgumentTypeError(f"{text} is not a path such as 20ms,2000mbit")
    return LongPath(int(parts[1]), int(parts[2]))


def sizes(text: str) -> list[int]:
    if text == "sweep":
        return SWEEP
    found = []
    for item in items(text):
        if not (size := re.fullmatch(r"([1-9]\d*) ?(?:([kmg])i?)?b?", item.lower())):
            raise argparse.ArgumentTypeError(f"{item} is not a size such as 8, 64K or 128MiB")
        found.append(int(size[1]) << 10 * " kmg".index(size[2] or " "))
    return found


def operations(text: str) -> list[str]:
    if not set(items(text)) <= set(OPS):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(OPS)}")
    return items(text)


def contender(text: str) -> tuple[str, Environment]:
    if not (parts := re.fullmatch(r"([\w.+-]+):(.*)", text)):
        raise argparse.ArgumentTypeError(f"{text} is not 'LABEL:NAME=VALUE NAME=VALUE'")
    return parts[1], settings(parts[2])


def contender_options() -> argparse.ArgumentParser:
    contenders = argparse.ArgumentParser(add_help=False)
    add = contenders.add_argument
    add("--only", type=items, help="from weft, socket, socket-a to socket-c or ib, and the labels")
    add(
        "--contender",
        type=contender,
        action="append",
        default=[],
        metavar="'LABEL:NAME=VALUE ...'",
        help="Weft with these settings, or the plugin that NCCL_NET and NCCL_NET_PLUGIN name",
    )
    return contenders


def parser() -> argparse.ArgumentParser:
    common = common_options()
    contest = [common, contender_options()]
    top = argparse.ArgumentParser(description=__doc__)
    parts = top.add_subparsers(dest="part", required=True)

    add = parts.add_parser("compare", parents=contest, help="measure beside peers").add_argument
    add("--ops", type=operations, default="allreduce,alltoall", help=f"from {','.join(OPS)}")
    add("--sizes", type=sizes, default="8,64K,1M,128M", help="default: %(default)s; or sweep")
    add(
        "--data",
        type=data,
        default=RANDOM,
        help=f"{', '.join(KINDS)}, or a folder from train --dump (default: %(default)s)",
    )
    add("--ranks", type=positive, default=2, help="default: 2")
    add("--rounds", type=positive, default=5, help="default: 5")
    add("--restart-every", type=positive, metavar="ROUNDS", help="start new processes this often")
    add("--rails", type=items, default=["unshaped"], help="rates such as 10gbit,1gbit; or loopback")
    add("--ports", type=rates, default=[], help="run on the software NIC, at these Gbit/s")
    add("--long-path", type=long_path, help="a round trip and a rate, such as 20ms,2000mbit")
    add("--cores", type=positive, help="confine each rank to this many cores of its own")
    add("--results", type=Path, default=RESULTS, help="the file to append to and resume from")

    training = parts.add_parser("train", parents=contest, help="train a GPT with PyTorch DDP")
    add = training.add_argument
    add("--rate", default="2.5gbit", help="of the link, or unshaped (default: %(default)s)")
    add("--dump", type=Path, help="write real gradients/ and weights/ here, for compare --data")
    Sizes.add_options(training)

    add = parts.add_parser("failover", parents=[common], help="lose a rail in mid-run").add_argument
    add("--rate", default="2gbit", help="of each of the two rails (default: %(default)s)")
    add("--trace", type=Path, default=TRACE, help="where to write each rail's throughput")

    add = parts.add_parser("table", help="print the table of a results file").add_argument
    add("results", type=Path, nargs="?", default=RESULTS)
    return top


def choose_contenders(
    options: argparse.Namespace, standard: dict[str, Environment]
) -> dict[str, Environment]:
    contenders = dict(standard)
    for label, own in options.contender:
        if label in contenders:
            raise RigError(f"the label {label} is taken")
        if "/" in (plugin := own.get("NCCL_NET_PLUGIN", "")):
            own["NCCL_NET_PLUGIN"] = str(existing(Path(plugin), f"check the path of {label}"))
        contenders[label] = own if "NCCL_NET" in own else contenders["weft"] | own
    if unknown := set(options.only or []) - contenders.keys():
        raise RigError(f"there is no contender {min(unknown)}: choose from {list(contenders)}")
    return {name: contenders[name] for name in options.only or contenders}


def run_training(options: argparse.Namespace, library: Path, extra: Environment) -> bool:
    contenders = choose_contenders(options, standard_contenders(library))
    if not options.only:
        # Tuning cannot help Socket on a link that it fills already.
        contenders = {n: own for n, own in contenders.items() if n not in TUNED_SOCKETS}
    if options.nccl:
        # PyTorch takes the NCCL that is loaded already.
        extra = extra | {"LD_PRELOAD": str(find_nccl(options.nccl))}
    model = Sizes.from_options(options)
    return train(contenders, model, options.rate, extra, options.dump, options.timeout)


def main() -> bool:
    options = parser().parse_args()
    if options.part == "table":
        print(nccl_results.table(nccl_results.read(existing(options.results, "run compare"))))
        return True
    library, extra = weft_library(options.dist), extra_settings(options)
    if options.part == "failover":
        return failover(library, options.nccl, options.rate, extra, options.trace, options.timeout)
    if options.part == "train":
        return run_training(options, library, extra)
    standard = rdma_contenders(library) if options.ports else standard_contenders(library)
    contenders = choose_contenders(options, standard)
    cores = len(os.sched_getaffinity(0))
    if options.ranks < 2:
        raise RigError("--ranks must be at least 2")
    if options.long_path and (options.ranks != 2 or options.ports):
        raise RigError("--long-path joins two ranks over TCP: leave out --ranks and --ports")
    if options.ranks * (options.cores or 0) > cores:
        raise RigError(f"{cores} cores cannot give {options.ranks} ranks {options.cores} each")
    return compare(
        Rig.build(options.nccl),
        Setup(options.ranks, options.rails, options.cores, extra, options.ports, options.long_path),
        options.data,
        contenders,
        options.ops,
        options.sizes,
        options.rounds,
        options.restart_every or options.rounds,
        options.results,
        options.timeout,
    )


if __name__ == "__main__":
    exit_with(main)
