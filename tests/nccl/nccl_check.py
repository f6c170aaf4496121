#!/usr/bin/env python3
"""Checks Weft's results under real NCCL, on a machine with one GPU and nvcc."""

import argparse
import os
from pathlib import Path

import nccl_rdma
import nccl_verify
from nccl_options import common_options, exit_with, extra_settings, items, positive
from nccl_rig import Rig, weft_library, weft_settings


def parser() -> argparse.ArgumentParser:
    common = common_options()
    top = argparse.ArgumentParser(description=__doc__)
    parts = top.add_subparsers(dest="part", required=True)

    jobs = max(len(os.sched_getaffinity(0)) // 3, 1)
    for part, cases, summary in (
        ("verify", nccl_verify.CASES, "check results"),
        ("rdma", nccl_rdma.CASES, "check results over verbs, on the software NIC"),
    ):
        add = parts.add_parser(part, parents=[common], help=summary).add_argument
        add("--cases", type=items, default=["*"], help=f"patterns for: {', '.join(cases)}")
        add("--jobs", type=positive, default=jobs, help="runs at once (a third of the cores)")
    add("--also-nccl", type=Path, action="append", default=[], help="repeat under this NCCL")
    return top


def main() -> bool:
    options = parser().parse_args()
    library, extra = weft_library(options.dist), extra_settings(options)
    limits = (options.jobs, options.timeout)
    if options.part == "verify":
        weft = weft_settings(options.dist, extra)
        return nccl_verify.verify(weft, options.nccl, options.cases, extra, *limits)
    rigs = [Rig.build(nccl) for nccl in (options.nccl, *options.also_nccl)]
    return nccl_rdma.verify(library, rigs, options.cases, extra, *limits)


if __name__ == "__main__":
    exit_with(main)
