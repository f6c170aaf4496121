"""Builds and runs the rigs that put several NCCL ranks on one GPU."""

import contextlib
import ctypes
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

RIG_DIR = Path(__file__).resolve().parent
ROOT = RIG_DIR.parents[1]
BUILT = ROOT / "target/nccl"

OPS = ["allreduce", "allgather", "reducescatter", "broadcast", "sendrecv", "alltoall"]

Environment = dict[str, str]


class RigError(Exception):
    """Something that the user has to put right."""


@dataclass(frozen=True)
class Outcome:
    output: str
    seconds: float
    failure: str | None

    def tail(self) -> str:
        return "\n".join(f"    {line}" for line in self.output.splitlines()[-15:])


@dataclass(frozen=True)
class Started:
    process: subprocess.Popen[bytes]
    log: IO[bytes]
    since: float

    def finish(self, timeout: float) -> Outcome:
        """Ends the program's input, and waits for it to exit."""
        assert self.process.stdin
        self.process.stdin.close()
        try:
            status = self.process.wait(timeout)
            failure = f"exit status {status}" if status else None
        except subprocess.TimeoutExpired:
            failure = f"still running after {timeout:g} s"
        return Outcome(self.output(0), time.monotonic() - self.since, failure)

    def written(self) -> int:
        return os.fstat(self.log.fileno()).st_size

    def output(self, start: int) -> str:
        return os.pread(self.log.fileno(), self.written() - start, start).decode(errors="replace")

    def await_text(self, text: str, timeout: float, start: int = 0) -> Outcome:
        """Waits for the program to print `text`. It is ended if it does not."""
        since, failure = time.monotonic(), None
        while text not in self.output(start) and not failure:
            if (status := self.process.poll()) is not None:
                failure = f"exit status {status}"
            elif time.monotonic() - since > timeout:
                failure = f"still running after {timeout:g} s"
                self.process.kill()
            time.sleep(0.05)
        return Outcome(self.output(start), time.monotonic() - since, failure)

    def ask(self, line: str, answer: str, timeout: float) -> Outcome:
        start = self.written()
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), f"{line}\n".encode())
        return self.await_text(answer, timeout, start)


def environment(settings: Environment) -> Environment:
    """This process's, with no NCCL or Weft settings but `settings`."""
    ours = ("NCCL_", "WEFT_", "RANK_", "STAND_IN_", "LOCAL_WORLD_SIZE")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    paths = [source.get("LD_LIBRARY_PATH") for source in (settings, os.environ)]
    libraries = {"LD_LIBRARY_PATH": ":".join(filter(None, paths))}
    return inherited | {"NCCL_DEBUG": "WARN"} | settings | libraries


@contextlib.contextmanager
def start(command: Sequence[str | Path], settings: Environment) -> Iterator[Started]:
    """Runs `command` with no NCCL or Weft settings but `settings`, and ends all that it started."""
    since = time.monotonic()
    # A rig that is killed leaves its temporary files behind.
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command,
            env=environment({"TMPDIR": scratch} | settings),
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            yield Started(process, log, since)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()


def run(command: Sequence[str | Path], settings: Environment, timeout: float) -> Outcome:
    with start(command, settings) as started:
        return started.finish(timeout)


def tool(*command: str | Path, env: Environment | None = None) -> str:
    """The output of a helper program, which must work."""
    if not shutil.which(command[0]):
        raise RigError(f"{command[0]} is not on PATH")
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    if done.returncode:
        raise RigError(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def existing(path: Path, remedy: str) -> Path:
    if not path.is_file():
        raise RigError(f"{path} is missing: {remedy}")
    return path.resolve()


def weft_library(dist: Path) -> Path:
    return existing(dist / "lib/libnccl-net-weft.so", "run make")


def weft_settings(dist: Path, extra: Environment) -> Environment:
    """What `weft run` sets for a user who has set `extra`."""
    program = existing(dist / "bin/weft", "run make")
    answer = tool(program, "run", "--json", "--", "true", env=environment(extra))
    return dict(json.loads(answer)["environment"])


def find_nccl(given: Path | None) -> Path:
    """The NCCL that the user named, or else PyTorch's, or else the system's."""
    remedy = "name NCCL's library with --nccl"
    if given:
        return existing(given, remedy)
    wheels = importlib.util.find_spec("nvidia")
    folders = [Path(at, "nccl/lib") for at in (wheels and wheels.submodule_search_locations) or []]
    for folder in [*folders, Path("/usr/lib64"), *Path("/usr/lib").glob("*-linux-gnu")]:
        if (folder / "libnccl.so.2").is_file():
            return (folder / "libnccl.so.2").resolve()
    raise RigError(f"libnccl.so.2 was not found: {remedy}")


@dataclass(frozen=True)
class Rig:
    """nccl_ranks.cpp, and the NCCL that it loads."""

    program: Path
    nccl: Path

    @staticmethod
    def build(nccl: Path | None) -> "Rig":
        library = find_nccl(nccl)
        source, program = RIG_DIR / "nccl_ranks.cpp", BUILT / "nccl_ranks"
        edited = max(file.stat().st_mtime for file in (source, *RIG_DIR.glob("*.h")))
        if not program.exists() or program.stat().st_mtime < edited:
            program.parent.mkdir(parents=True, exist_ok=True)
            # Checking a result takes most of its time in a hash, which wide vectors speed up.
            flags = ["-std=c++17", "-O3", "-Xcompiler", "-march=native"]
            tool("nvcc", *flags, "-o", program, source, "-ldl")
        return Rig(program, library)

    def nccl_version(self) -> str:
        code = ctypes.c_int()
        ctypes.CDLL(str(self.nccl), os.RTLD_LAZY).ncclGetVersion(ctypes.byref(code))
        return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"

    def command(self, ranks: int, ops: Sequence[str], sizes: Sequence[int]) -> list[str | Path]:
        return [self.program, self.nccl, str(ranks), *workload(ops, sizes)]


def workload(ops: Sequence[str], sizes: Sequence[int]) -> list[str]:
    return [",".join(ops), ",".join(map(str, sizes))]


@contextlib.contextmanager
def hosts(count: int, rates: Sequence[str]) -> Iterator[Environment]:
    """Makes `count` hosts, and yields the settings that put the rig on them."""
    if os.geteuid() != 0:
        raise RigError("making network namespaces needs root; compare has --rails loopback")
    prefix = f"weft-bench-{os.getpid()}-"
    tool(RIG_DIR / "hosts", "up", prefix, str(count), *rates)
    try:
        yield {"RANK_NETNS": prefix, "NCCL_SOCKET_IFNAME": "rail"}
    finally:
        tool(RIG_DIR / "hosts", "down", prefix, str(count))


def enter_host(name: str) -> None:
    """Moves the calling thread, and those that it then starts, to a namespace, by name or path."""
    with open(Path("/var/run/netns", name)) as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"cannot enter {name}")
