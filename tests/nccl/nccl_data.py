"""Chooses what nccl_ranks.cpp sends, and names it in results. nccl_data.h makes the data."""

import argparse
import hashlib
from dataclasses import dataclass
from pathlib import Path

from nccl_rig import Environment

RANDOM, INTEGERS = "random", "integers"
KINDS = {
    RANDOM: "random words, which do not compress",
    "bf16": "Gaussian bf16",
    "bf16-in-fp32": "Gaussian bf16 widened to fp32",
    INTEGERS: "small integers in fp32",
}


@dataclass(frozen=True)
class Data:
    # A kind, or what a dump holds and its digest, so that another dump is measured afresh.
    label: str
    settings: Environment


def describe(label: str) -> str:
    return KINDS.get(label, label)


def data(text: str) -> Data:
    """Reads --data: a kind, or the folder of a dump."""
    if text in KINDS:
        return Data(text, {"RANK_DATA": text})
    folder = Path(text).resolve()
    for element in ("bf16", "fp32"):
        if (folder / f"0.{element}").is_file():
            digest = hashlib.sha256()
            for path in sorted(folder.glob(f"*.{element}")):
                digest.update(path.read_bytes())
            label = f"{element} {folder.name} from the dump {digest.hexdigest()[:12]}"
            return Data(label, {"RANK_DATA": str(folder)})
    raise argparse.ArgumentTypeError(
        f"{text} is not one of {', '.join(KINDS)}, nor a folder that holds 0.fp32 or 0.bf16, "
        "such as the gradients/ or weights/ that `train --dump` writes"
    )
