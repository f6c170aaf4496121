"""Weft, a network plugin for NCCL."""

import json
import os
import subprocess
from pathlib import Path

__all__ = ["enable"]

_PACKAGE = Path(__file__).resolve().parent
_LIBRARY = _PACKAGE / "lib" / "libnccl-net-weft.so"
_PROGRAM = _PACKAGE / "bin" / "weft"


def enable() -> None:
    """Make NCCL use Weft, in this process and in those that it starts.

    Call this before `torch.distributed.init_process_group`: NCCL chooses its network once. It sets
    the variables that `weft run` sets, so a Weft that cannot start is an error, not a silent
    fallback to sockets, warnings are shown unless `NCCL_DEBUG` is set, and EFA and Slingshot get
    their defaults. It needs NCCL 2.21 or later.

    Raises:
        RuntimeError: the library is missing, or lies at a path that NCCL cannot take.
    """
    command = [str(_PROGRAM), "run", "--json", "--", "true"]
    try:
        ran = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        answer = json.loads(ran.stdout)
    except (OSError, ValueError) as error:
        raise RuntimeError(f"cannot run {_PROGRAM}: {error}; install nccl-weft again") from error
    if "error" in answer:
        raise RuntimeError(answer["error"])
    # JSON cannot carry a path that is not UTF-8.
    os.environ.update(answer["environment"], NCCL_NET_PLUGIN=str(_LIBRARY))
