"""Puts one bug at a time into a copy of the source, and expects the quick seeds to find each.

usage: simulate_mutants.py SCRATCH_DIRECTORY
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent


class Simulator(NamedTuple):
    package: str
    source: Path


ENGINE = Simulator("nccl-weft-engine", Path("engine/src"))
MUX = Simulator("nccl-weft-mux", Path("transports/mux/src"))


class Mutant(NamedTuple):
    bug: str
    file: str
    right: str
    wrong: str
    simulator: Simulator = ENGINE


MUTANTS = [
    Mutant(
        "pieces that have landed are sent again",
        "flow/outbound/mod.rs",
        " & !credit.landed",
        "",
    ),
    Mutant(
        "an epoch is confirmed before its dead links are dropped",
        "peer/receiving/recovery.rs",
        "self.retire_superseded(rail);\n                self.generations",
        "self.generations",
    ),
    Mutant(
        "small messages are not replayed",
        "flow/outbound/mod.rs",
        "self.told = 0;",
        "",
    ),
    Mutant(
        "lost completions are not reported again",
        "flow/inbound.rs",
        "!posted.is_open() && posted.landed != 0",
        "false",
    ),
    Mutant(
        "a large send completes before it is acknowledged",
        "flow/outbound/mod.rs",
        "SendStage::Delivered if send.being_read == 0",
        "SendStage::Delivered | SendStage::Putting { .. } if send.unposted | send.being_read == 0",
    ),
    Mutant(
        "a small message takes a buffer that a large one is filling",
        "flow/inbound.rs",
        "eager.from.max(self.first_open)",
        "self.first_open",
    ),
    Mutant(
        "a credit ignores the small message that is on its way to it",
        "flow/outbound/mod.rs",
        "self.replay.claim(credit.tag).is_some()",
        "false",
    ),
    Mutant(
        "an acknowledgement that was lost is not repeated",
        "peer/receiving/notes.rs",
        "resume.is_some() || ",
        "",
    ),
    Mutant(
        "notes from an earlier epoch are believed",
        "peer/sending/events.rs",
        "is_control && self.phase == Phase::Running;",
        "is_control;",
    ),
    Mutant(
        "idle flows may take the last slots",
        "peer/receiving/slots.rs",
        "if held < 2 * excess",
        "if held <= 2 * excess + SLOTS",
    ),
    Mutant(
        "a request for a slot is not repeated in a new epoch",
        "flow/outbound/mod.rs",
        "self.sends[request].needs_slot = self.credits.offer(buffer).rails.is_empty();",
        "",
    ),
    Mutant(
        "a sender that aborts leaves its puts on the links",
        "peer/sending/flows.rs",
        "for rail in rails.and(self.live)",
        "for rail in RailSet::EMPTY",
    ),
    Mutant(
        "a receiver that aborts leaves its buffers to the links",
        "peer/receiving/flows.rs",
        "for rail in rails {",
        "for rail in RailSet::EMPTY {",
    ),
    Mutant(
        "a flow sends records after its close",
        "flow/sender.rs",
        "Phase::Running if self.close == SendState::Sent => false,",
        "",
    ),
    Mutant(
        "a close that was lost is not repeated",
        "flow/sender.rs",
        "self.close.repeat();",
        "",
    ),
    Mutant(
        "a connect fails with the peer that it had joined",
        "service/setup.rs",
        "Opening::PeerEnded(_) if !is_overdue",
        "Opening::PeerEnded(_) if false",
    ),
    Mutant(
        "a link closes while its peer may still write",
        "shared/closing.rs",
        "self.transfer == Transfer::Rma && self.links[link].expects_puts()",
        "self.transfer == Transfer::Rma && link == usize::MAX",
        MUX,
    ),
    Mutant(
        "a dropped connection is used again",
        "shared/reopening.rs",
        "filter(|_| !is_connected)",
        "filter(|_| false)",
        MUX,
    ),
    Mutant(
        "a link closes while the library holds its buffers",
        "shared/link_state.rs",
        "self.puts + self.receives + self.flushes > 0",
        "false",
        MUX,
    ),
    Mutant(
        "a put that was lost goes unnoticed",
        "monitor.rs",
        "(has_frames && !activity.misses_put)",
        "has_frames",
        MUX,
    ),
]


def copy_sources(copy: Path) -> None:
    shutil.rmtree(copy, ignore_errors=True)
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)


def simulate(copy: Path, simulator: Simulator) -> str | None:
    """Returns how the quick seeds fail, if they do. Code that does not build ends the program."""
    command = [os.environ.get("CARGO", "cargo"), "test", "--locked", "--quiet"]
    command += ["--target-dir", str(copy.parent / "target"), "--package", simulator.package]
    command += ["--test", "simulation", "every_byte"]
    environment = {**os.environ, "RUSTFLAGS": "--cap-lints allow", "RUST_BACKTRACE": "0"}
    environment.pop("WEFT_SIMULATION_SEEDS", None)
    subprocess.run([*command, "--no-run"], cwd=copy, env=environment, check=True)
    run = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)
    if run.returncode == 0:
        return None
    panic = re.search(r"panicked at .*\n(.*)", run.stdout)
    return panic[1] if panic else run.stderr.strip().splitlines()[-1].strip()


def main(scratch: Path) -> None:
    copy = scratch / "source"
    copy_sources(copy)
    for mutant in MUTANTS:
        if (copy / mutant.simulator.source / mutant.file).read_text().count(mutant.right) != 1:
            sys.exit(f"{mutant.file} no longer has exactly one {mutant.right!r}: update MUTANTS")
    for simulator in ENGINE, MUX:
        if failure := simulate(copy, simulator):
            sys.exit(f"{simulator.package} fails as it is: {failure}")
    missed = 0
    for mutant in MUTANTS:
        file = copy / mutant.simulator.source / mutant.file
        original = file.read_text()
        file.write_text(original.replace(mutant.right, mutant.wrong))
        failure = simulate(copy, mutant.simulator)
        file.write_text(original)
        missed += failure is None
        print(f"found: {mutant.bug}\n    {failure}" if failure else f"MISSED: {mutant.bug}")
        sys.stdout.flush()
    print(f"the simulators found {len(MUTANTS) - missed} of {len(MUTANTS)} bugs")
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
