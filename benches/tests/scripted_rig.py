#!/usr/bin/env python3
"""Answers as nccl_ranks.cpp does, with the time that SCRIPTED_US gives, and logs each turn."""

import os
import sys

if __name__ == "__main__":
    print("loaded in 0.0 s", flush=True)
    for line in sys.stdin:
        ops, sizes = (words.split(",") for words in line.split())
        with open(os.environ["SCRIPTED_LOG"], "a") as log:
            hosts = int(sys.argv[2]) // int(os.environ.get("RANK_PER_HOST", 1))
            print(hosts, os.environ["NCCL_NET"], line.strip(), file=log)
        if "SCRIPTED_US" not in os.environ:
            sys.exit("WRONG: as scripted")
        for op in ops:
            for size in sizes:
                print(f"{op} {size} B {os.environ['SCRIPTED_US']} us 1.0 GB/s busbw 1.0 cores/rank")
        print("all results correct", flush=True)
