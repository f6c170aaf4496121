"""Puts NCCL and Weft on the software RDMA NIC of tests/nic."""

import contextlib
import ctypes
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nccl_rig import BUILT, ROOT, Environment, RigError, tool

CARD = "soft"
DELAY_US = 2
CLONE_NEWNS = 0x20000
CLASSES = Path("/sys/class")


@dataclass(frozen=True)
class Host:
    """One InfiniBand card with a function for each port. Every rank that opens it gets its own."""

    sysfs: Path
    settings: Environment

    def state_file(self, port: int) -> Path:
        return self.sysfs / f"{CARD}{port}/ports/1/state"


@dataclass(frozen=True)
class SoftwareNic:
    folder: Path

    def host(self, rates: Sequence[float]) -> Host:
        """Describes a host with ports of these Gbit/s. NCCL takes PCI paths from the first host."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        for port, rate in enumerate(rates):
            device = folder / f"sys/{CARD}{port}"
            files = {
                "sys_image_guid": "0200:0000:0000:0001",
                "ports/1/state": "4: ACTIVE",
                "ports/1/link_layer": "InfiniBand",
                "ports/1/rate": f"{rate:g} Gb/sec",
                "ports/1/delay": str(DELAY_US),
                "ports/1/lid": str(port + 1),
                "ports/1/gids/0": f"fe80::{port + 1}",
            }
            for name, text in files.items():
                (device / name).parent.mkdir(parents=True, exist_ok=True)
                (device / name).write_text(f"{text}\n")
            function = self.folder / f"devices/pci0000:f0/0000:f0:00.0/0000:f1:00.{port}"
            if not function.exists():
                function.mkdir(parents=True)
                (function / "subsystem").symlink_to("/sys/bus/pci")
            (device / "device").symlink_to(function)
        with contextlib.suppress(FileExistsError):
            (CLASSES / "infiniband").symlink_to(folder / "sys")
        settings = {
            "LD_LIBRARY_PATH": str(BUILT / "nic/verbs"),
            "STAND_IN_SYSFS": str(folder / "sys"),
            "STAND_IN_FABRIC": str(folder),
            "NCCL_SOCKET_IFNAME": "lo",
            # NCCL 2.28 crashes when it chooses a kind of GIN for a card that is not NVIDIA's.
            "NCCL_GIN_TYPE": "2",
        }
        return Host(folder / "sys", settings)


def make_classes_writable(folder: Path) -> None:
    """Gives this thread, and what it starts, a /sys/class of its own that has no `infiniband`."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNS):
        cause = os.strerror(ctypes.get_errno())
        raise RigError(f"the software NIC needs root, for a mount namespace: {cause}")
    tool("mount", "--make-rprivate", "/")
    tool("mount", "-t", "tmpfs", "classes", folder)
    for real in CLASSES.iterdir():
        if real.name != "infiniband":
            (folder / real.name).mkdir()
            tool("mount", "--bind", real, folder / real.name)
    tool("mount", "--move", folder, CLASSES)


@contextlib.contextmanager
def software_nic() -> Iterator[SoftwareNic]:
    tool(ROOT / "tests/nic/build", BUILT / "nic")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        classes = Path(name, "class")
        classes.mkdir()
        make_classes_writable(classes)
        yield SoftwareNic(Path(name))
