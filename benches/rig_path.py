"""Puts tests/nccl on the import path. The benchmarks run on the rig of those tests."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/nccl"))
