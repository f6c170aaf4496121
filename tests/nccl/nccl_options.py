"""What the command lines of nccl_check.py and benches/nccl_bench.py share."""

import argparse
import io
import re
import shlex
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from nccl_rig import ROOT, Environment, RigError


def items(text: str) -> list[str]:
    if found := [item.strip() for item in text.split(",") if item.strip()]:
        return found
    raise argparse.ArgumentTypeError("the list is empty")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above zero")
    return int(text)


def settings(text: str) -> Environment:
    words = shlex.split(text)
    if not all(re.match(r"\w+=", word) for word in words):
        raise argparse.ArgumentTypeError(f"{text} is not NAME=VALUE pairs between spaces")
    return dict(word.split("=", 1) for word in words)


def common_options() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    add = common.add_argument
    add("--dist", type=Path, default=ROOT / "dist", help="what make built")
    add("--nccl", type=Path, help="libnccl.so.2 (default: PyTorch's, else the system's)")
    add("--timeout", type=positive, default=120, help="seconds for one run (default: 120)")
    add(
        "--env",
        type=settings,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="set in every run; NCCL_ and WEFT_ variables are not inherited",
    )
    return common


def extra_settings(options: argparse.Namespace) -> Environment:
    """Everything that --env sets."""
    return {name: value for group in options.env for name, value in group.items()}


def exit_with(main: Callable[[], bool]) -> NoReturn:
    """Runs a program's `main`, which says whether everything passed."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    # Being told to stop removes the namespaces and ends the rig, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(0 if main() else 1)
    except (RigError, OSError) as error:
        sys.exit(f"{Path(sys.argv[0]).stem}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
