"""The `weft` command: becomes the program in this package, which finds the library beside it."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    # Python ignores these, and the job under `weft run` would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    program = Path(__file__).resolve().parent / "bin" / "weft"
    try:
        os.execv(program, ["weft", *sys.argv[1:]])
    except OSError as error:
        print(f"weft: cannot run {program}: {error}; install nccl-weft again", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
