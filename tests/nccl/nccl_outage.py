"""Cuts a host's only RDMA port under a workload's RANK_LOOP, and later restores it."""

import time
from dataclasses import dataclass
from pathlib import Path

from nccl_rig import Started

STEPS = 5
# A step moves megabytes. Over RDMA, only a few notes of a link's side channel cross loopback.
TCP_BYTES_A_STEP = 256 << 10


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


@dataclass(frozen=True)
class Outage:
    state_file: Path
    folder: Path

    def steps(self) -> int:
        path = self.folder / "steps"
        return path.read_text().count("\n") if path.exists() else 0

    def await_path(self, started: Started, is_tcp: bool, deadline: float) -> bool:
        """Waits for some steps in a row whose bytes took that path."""
        steps, sent = self.steps(), loopback_bytes()
        while started.process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
            if (done := self.steps() - steps) >= STEPS:
                if (loopback_bytes() - sent > done * TCP_BYTES_A_STEP) == is_tcp:
                    return True
                steps, sent = self.steps(), loopback_bytes()
        return False

    def direct(self, started: Started, timeout: float) -> str | None:
        deadline = time.monotonic() + timeout
        (self.folder / "go").touch()
        for state, is_tcp, fault in (
            ("4: ACTIVE", False, "it did not start on RDMA"),
            ("1: DOWN", True, "it did not go on over TCP"),
            ("4: ACTIVE", False, "it did not return to RDMA"),
        ):
            # The card must never read a file that is half written.
            draft = self.folder / "state"
            draft.write_text(f"{state}\n")
            draft.replace(self.state_file)
            if not self.await_path(started, is_tcp, deadline):
                return fault
        (self.folder / "stop").touch()
        return None
