"""What the grid measures, and what it leaves alone when it resumes."""

import contextlib
import io
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import grid_cells
import nccl_results
from grid_cells import Layout
from nccl_compare import Effort
from nccl_grid import grid
from nccl_rig import ROOT, Environment, Rig, RigError, weft_settings

WEFT = {"NCCL_NET": "weft", "SCRIPTED_US": "10"}
SOCKET = {"NCCL_NET": "Socket", "SCRIPTED_US": "15"}


class Resuming(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.results, self.log = Path(folder.name, "results"), Path(folder.name, "log")

    def measure(
        self,
        machine: str = "first",
        nccl: str = "2.32.7",
        weft: Environment = WEFT,
        layouts: Sequence[Layout] = (Layout(2),),
        sizes: Sequence[int] = (8,),
        rounds: int = 2,
    ) -> list[str]:
        """The turns that were taken."""
        self.log.write_text("")
        network = contextlib.nullcontext({"SCRIPTED_LOG": str(self.log)})
        with (
            mock.patch("nccl_compare.hosts", return_value=network),
            mock.patch("nccl_compare.describe_machine", return_value=f"{machine}, NCCL {nccl}"),
            mock.patch.object(Rig, "nccl_version", return_value=nccl),
            contextlib.redirect_stdout(io.StringIO()) as output,
        ):
            rig = Rig(Path(__file__).with_name("scripted_rig.py"), Path("unused"))
            contenders = {layout: {"weft": weft, "socket": SOCKET} for layout in layouts}
            effort = Effort(rounds, rounds, milliseconds=1, timeout=30)
            self.passed = grid(rig, contenders, ["broadcast"], sizes, {}, effort, self.results)
        self.output = output.getvalue()
        return self.log.read_text().splitlines()

    def test_rounds_rotate_and_each_layout_gets_a_line(self) -> None:
        turns = self.measure(layouts=[Layout(3), Layout(2, 2)])
        order = ["weft", "Socket", "Socket", "weft"]
        self.assertEqual(turns, [f"{n} {net} broadcast 8" for n in (3, 2) for net in order])
        self.assertTrue(self.passed)
        self.assertRegex(self.output, r"broadcast +3 +1.50\nbroadcast +2x2 +1.50\n")

    def test_another_machine_measures_only_the_missing_cells(self) -> None:
        self.measure()
        self.assertEqual(self.measure("second"), [])
        turns = self.measure("second", sizes=[8, 32])
        self.assertEqual(set(turns), {"2 weft broadcast 32", "2 Socket broadcast 32"})
        self.assertIn("1.50 1.50", self.output)

    def test_an_unfinished_cell_goes_on_in_its_boot_and_starts_again_in_another(self) -> None:
        self.measure(rounds=1)
        self.assertEqual(len(self.measure(rounds=2)), 2)
        self.assertEqual(len(self.measure("second", rounds=3)), 6)

    def test_another_nccl_or_build_is_measured_afresh(self) -> None:
        self.measure()
        self.assertEqual(len(self.measure(nccl="2.28.9")), 4)
        self.assertEqual(len(self.measure("second", weft=WEFT | {"SCRIPTED_US": "5"})), 4)
        self.assertRegex(self.output, r"broadcast +2 +3.00\n")

    def test_a_wrong_result_fails_the_run_and_leaves_no_row(self) -> None:
        self.measure(weft={"NCCL_NET": "weft"})
        self.assertFalse(self.passed)
        self.assertIn("WRONG", self.output)
        self.assertEqual({row.contender for row in nccl_results.read(self.results)}, {"socket"})


class Choosing(unittest.TestCase):
    def test_the_reference_cells_are_in_the_grid(self) -> None:
        self.assertEqual(len(set(grid_cells.REFERENCE_CELLS) & set(grid_cells.CELLS)), 72)

    def test_a_bad_layout_is_named(self) -> None:
        for layout in ("1", "2x0", "two"):
            command = [sys.executable, f"{ROOT}/benches/nccl_bench.py", "grid", "--layouts", layout]
            done = subprocess.run(command, capture_output=True, text=True)
            self.assertEqual(done.returncode, 2)
            self.assertIn(f"{layout} is not two or more hosts", done.stderr)

    def test_weft_gets_what_weft_run_sets(self) -> None:
        settings = weft_settings(ROOT / "dist", {})
        self.assertEqual(settings["NCCL_NET"], "weft")
        self.assertTrue(Path(settings["NCCL_NET_PLUGIN"]).is_file())
        # It would override the level that --env asks for.
        self.assertNotIn("NCCL_DEBUG", settings)
        with self.assertRaisesRegex(RigError, "bin/weft is missing: run make"):
            weft_settings(ROOT / "benches", {})
