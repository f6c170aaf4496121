"""Compiles the library and the program into the wheel, and tags it for what they need.

A wheel built from source serves the machine that built it, and is tagged linux_ARCH. With
WHEEL_GLIBC set, as `make wheel` does, Zig links for that glibc and the tag is manylinux.
"""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PLUGIN = "lib/libnccl-net-weft.so"
RCCL_NAME = "librccl-net-weft.so"
# The place in the package, then what Cargo builds for it. They match the Makefile's commands.
PARTS = {
    PLUGIN: "rustc --package nccl-weft --lib --crate-type cdylib",
    "bin/weft": "build --package nccl-weft-cli",
}


def build(root: str, arguments: str, glibc: str) -> str:
    """Run Cargo, and return the path of the last file that it made."""
    verb, *selection = arguments.split()
    command = ["cargo", verb]
    if glibc:
        target = f"{platform.machine()}-unknown-linux-gnu.{glibc}"
        command = ["cargo-zigbuild", verb.replace("build", "zigbuild"), "--target", target]
    command += [*selection, "--release", "--locked", "--message-format=json-render-diagnostics"]
    lines = subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE).stdout
    messages = [json.loads(line) for line in lines.splitlines() if line.startswith(b"{")]
    artifacts = [message for message in messages if message["reason"] == "compiler-artifact"]
    return str(artifacts[-1]["filenames"][0])


class CargoHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":
            raise SystemExit("Weft runs only on Linux, as NCCL does")
        if version == "editable":
            raise SystemExit("Weft has no editable install: run `make`, and use dist/bin/weft")
        if not shutil.which("cargo"):
            raise SystemExit("Building Weft needs Rust's cargo: install Rust, or a built wheel")
        glibc = os.environ.get("WHEEL_GLIBC", "")
        files = {place: build(self.root, arguments, glibc) for place, arguments in PARTS.items()}
        # The directory must last until the wheel is written.
        self._scratch = tempfile.TemporaryDirectory()
        # A wheel cannot hold a link, and each of its files needs a source of its own.
        copy = shutil.copy(files[PLUGIN], Path(self._scratch.name, RCCL_NAME))
        files[f"lib/{RCCL_NAME}"] = str(copy)
        for place, file in files.items():
            build_data["force_include"][file] = f"nccl_weft/{place}"
        notices = Path(self._scratch.name, "third-party-licenses.txt")
        notices.write_bytes(subprocess.check_output(["tools/third-party-licenses"], cwd=self.root))
        build_data["extra_metadata"][str(notices)] = notices.name
        system = f"manylinux_{glibc.replace('.', '_')}" if glibc else "linux"
        build_data["tag"] = f"py3-none-{system}_{platform.machine()}"
        build_data["pure_python"] = False
