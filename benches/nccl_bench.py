#!/usr/bin/env python3
"""Measures Weft under real NCCL, on a machine with one GPU and nvcc."""

import argparse
import os
import re
from pathlib import Path

import grid_cells
import nccl_results
import rig_path  # noqa: F401
from delay_line import LongPath
from gpt_sizes import Sizes
from grid_cells import Layout
from nccl_compare import Effort, Setup, compare, rdma_contenders, standard_contenders
from nccl_data import KINDS, RANDOM, data
from nccl_failover import failover
from nccl_grid import TUNER_OFF, grid
from nccl_options import common_options, exit_with, extra_settings, items, positive, settings
from nccl_results import TUNED_SOCKETS
from nccl_rig import (
    OPS,
    ROOT,
    Environment,
    Rig,
    RigError,
    existing,
    find_nccl,
    weft_library,
    weft_settings,
)
from nccl_train import train

RESULTS = ROOT / "target/benches/results.jsonl"
GRID_RESULTS = ROOT / "target/benches/grid.jsonl"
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


def layouts(text: str) -> list[Layout]:
    found = []
    for item in items(text):
        parts = re.fullmatch(r"([1-9]\d*)(?:x([1-9]\d*))?", item)
        if not parts or int(parts[1]) < 2:
            raise argparse.ArgumentTypeError(
                f"{item} is not two or more hosts, such as 4, or hosts x ranks, such as 2x2"
            )
        found.append(Layout(int(parts[1]), int(parts[2] or 1)))
    return found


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


def effort_options(rounds: int, milliseconds: int, results: Path) -> argparse.ArgumentParser:
    effort = argparse.ArgumentParser(add_help=False)
    add = effort.add_argument
    add("--rounds", type=positive, default=rounds, help="default: %(default)s")
    add("--restart-every", type=positive, metavar="ROUNDS", help="start new processes this often")
    add(
        "--milliseconds",
        type=positive,
        default=milliseconds,
        help="time each case for this long in a round (default: %(default)s)",
    )
    add("--results", type=Path, default=results, help="the file to append to and resume from")
    return effort


def parser() -> argparse.ArgumentParser:
    common = common_options()
    contest = [common, contender_options()]
    top = argparse.ArgumentParser(description=__doc__)
    parts = top.add_subparsers(dest="part", required=True)

    parents = [*contest, effort_options(rounds=3, milliseconds=25, results=GRID_RESULTS)]
    summary = "measure every operation, size and layout beside the best peer"
    add = parts.add_parser("grid", parents=parents, help=summary).add_argument
    add("--layouts", type=layouts, default=grid_cells.LAYOUTS, help="default: 2,3,4,8,2x2")
    add("--ops", type=operations, default=OPS, help=f"default: {','.join(OPS)}")
    add("--sizes", type=sizes, default=grid_cells.SIZES, help="default: 18, from 8 B to 128 MiB")
    add("--tuner-off", action="store_true", help=f"add {TUNER_OFF}: Weft with WEFT_TUNER=off")

    parents = [*contest, effort_options(rounds=5, milliseconds=100, results=RESULTS)]
    add = parts.add_parser("compare", parents=parents, help="measure beside peers").add_argument
    add("--ops", type=operations, default="allreduce,alltoall", help=f"from {','.join(OPS)}")
    add("--sizes", type=sizes, default="8,64K,1M,128M", help="default: %(default)s; or sweep")
    add(
        "--data",
        type=data,
        default=RANDOM,
        help=f"{', '.join(KINDS)}, or a folder from train --dump (default: %(default)s)",
    )
    add("--ranks", type=positive, default=2, help="default: 2")
    add("--ranks-per-host", type=positive, default=1, help="default: 1")
    add("--rails", type=items, default=["unshaped"], help="rates such as 10gbit,1gbit; or loopback")
    add("--ports", type=rates, default=[], help="run on the software NIC, at these Gbit/s")
    add("--long-path", type=long_path, help="a round trip and a rate, such as 20ms,2000mbit")
    add("--cores", type=positive, help="confine each rank to this many cores of its own")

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


def run_training(options: argparse.Namespace, weft: Environment, extra: Environment) -> bool:
    contenders = choose_contenders(options, standard_contenders(weft))
    if not options.only:
        # Tuning cannot help Socket on a link that it fills already.
        contenders = {n: own for n, own in contenders.items() if n not in TUNED_SOCKETS}
    if options.nccl:
        # PyTorch takes the NCCL that is loaded already.
        extra = extra | {"LD_PRELOAD": str(find_nccl(options.nccl))}
    model = Sizes.from_options(options)
    return train(contenders, model, options.rate, extra, options.dump, options.timeout)


def effort(options: argparse.Namespace) -> Effort:
    rounds_a_process = options.restart_every or options.rounds
    return Effort(options.rounds, rounds_a_process, options.milliseconds, options.timeout)


def run_grid(options: argparse.Namespace, weft: Environment, extra: Environment) -> bool:
    standard = standard_contenders(weft)
    if options.tuner_off or TUNER_OFF in (options.only or []):
        standard[TUNER_OFF] = weft | {"WEFT_TUNER": "off"}
    chosen = choose_contenders(options, standard)

    def contenders(layout: Layout) -> dict[str, Environment]:
        spared = set() if options.only else set(TUNED_SOCKETS) - set(layout.peers)
        return {name: own for name, own in chosen.items() if name not in spared}

    return grid(
        Rig.build(options.nccl),
        {layout: contenders(layout) for layout in options.layouts},
        options.ops,
        options.sizes,
        extra,
        effort(options),
        options.results,
    )


def run_comparison(options: argparse.Namespace, weft: Environment, extra: Environment) -> bool:
    standard = rdma_contenders(weft) if options.ports else standard_contenders(weft)
    contenders = choose_contenders(options, standard)
    cores = len(os.sched_getaffinity(0))
    if options.ranks < 2:
        raise RigError("--ranks must be at least 2")
    if options.ranks % options.ranks_per_host or options.ranks == options.ranks_per_host:
        raise RigError("--ranks-per-host must divide --ranks among two or more hosts")
    if options.long_path and (options.ranks != 2 or options.ports):
        raise RigError("--long-path joins two ranks over TCP: leave out --ranks and --ports")
    if options.ranks * (options.cores or 0) > cores:
        raise RigError(f"{cores} cores cannot give {options.ranks} ranks {options.cores} each")
    setup = Setup(
        options.ranks,
        options.rails,
        options.cores,
        extra,
        options.ports,
        options.long_path,
        options.ranks_per_host,
    )
    comparison = compare(
        Rig.build(options.nccl),
        setup,
        options.data,
        contenders,
        options.ops,
        options.sizes,
        effort(options),
        options.results,
    )
    print(f"\n{nccl_results.table(comparison.rows)}")
    return comparison.passed


def main() -> bool:
    options = parser().parse_args()
    if options.part == "table":
        print(nccl_results.table(nccl_results.read(existing(options.results, "run compare"))))
        return True
    library, extra = weft_library(options.dist), extra_settings(options)
    if options.part == "failover":
        return failover(library, options.nccl, options.rate, extra, options.trace, options.timeout)
    run = {"grid": run_grid, "compare": run_comparison, "train": run_training}[options.part]
    return run(options, weft_settings(options.dist, extra), extra)


if __name__ == "__main__":
    exit_with(main)
