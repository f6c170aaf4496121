"""Weft, a network plugin for NCCL."""

import os
import re
from pathlib import Path

__all__ = ["enable"]

_LIBRARY = Path(__file__).resolve().parent / "lib" / "libnccl-net-weft.so"
# NCCL reads NCCL_NET_PLUGIN as a list of names between commas, and cuts a longer name short.
_LONGEST_PATH = 254


def enable() -> None:
    """Make NCCL use Weft, in this process and in those that it starts.

    Call this before `torch.distributed.init_process_group`: NCCL chooses its network once. It sets
    the variables that `weft run` sets, so a Weft that cannot start is an error, not a silent
    fallback to sockets, and warnings are shown unless `NCCL_DEBUG` is set. It needs NCCL 2.21 or
    later.

    Raises:
        RuntimeError: the library is missing, or lies at a path that NCCL cannot take.
    """
    path = str(_LIBRARY)
    if not _LIBRARY.is_file():
        raise RuntimeError(f"{path} is missing; install nccl-weft again")
    if "," in path or len(os.fsencode(path)) > _LONGEST_PATH:
        raise RuntimeError(
            f"NCCL cannot take the path {path}, which has a comma or over {_LONGEST_PATH} bytes; "
            "move it, or set NCCL_NET_PLUGIN=weft and add its directory to LD_LIBRARY_PATH"
        )
    os.environ.update(NCCL_NET_PLUGIN=path, NCCL_NET="weft", NCCL_NET_PLUGIN_REF_COUNT="1")
    if not _has_debug_level():
        os.environ["NCCL_DEBUG"] = "WARN"


def _has_debug_level() -> bool:
    """Whether the user has set NCCL_DEBUG, here or in a file that the environment overrides."""
    own = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    files = [Path(name) for name in (own, "/etc/nccl.conf") if os.path.isfile(name)]
    texts = [file.read_bytes() for file in files if os.access(file, os.R_OK)]
    in_file = any(re.search(rb"^NCCL_DEBUG=\S", text, re.MULTILINE) for text in texts)
    return in_file or bool(os.environ.get("NCCL_DEBUG"))
