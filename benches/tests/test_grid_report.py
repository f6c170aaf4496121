"""What the report makes of a results file."""

import json
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from xml.etree import ElementTree

import nccl_results
from grid_cells import CELLS, RAIL, REFERENCE_CELLS, Cell, Layout
from nccl_compare import Setup
from nccl_results import Row
from nccl_rig import ROOT

CELL = Cell("allreduce", Layout(4), 8)
PAGE = "before\n<!-- grid summary -->\n{}<!-- end of grid summary -->\nafter\n"


def rounds(contender: str, *times: float, cell: Cell = CELL, boot: str = "first") -> list[Row]:
    layout = cell.layout
    setup = Setup(layout.ranks, [RAIL], None, {}, ranks_per_host=layout.ranks_per_host)
    who = ("GPU, NCCL 2.32.7", boot, str(setup), "random", contender, "build")
    return [Row(*who, number, cell.op, cell.size, time, 1, 1) for number, time in enumerate(times)]


def whole_grid() -> list[Row]:
    """Weft is at 2x in the reference cells and level in the others, but for one at 0.5x."""
    rows = []
    for cell in CELLS:
        time = 50 if cell in REFERENCE_CELLS else 200 if cell == CELLS[-1] else 100
        rows += rounds("weft", time, cell=cell) + rounds("tuner-off", 1.25 * time, cell=cell)
        rows += [row for peer in cell.layout.peers for row in rounds(peer, 100, cell=cell)]
    return rows


class Reporting(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.results = self.folder / "results"

    def report(self, rows: Iterable[Row], *options: str | Path, status: int = 0) -> str:
        self.results.write_text("".join(json.dumps({"format": 2} | asdict(r)) + "\n" for r in rows))
        program = ROOT / "benches/grid_report.py"
        done = subprocess.run(
            [sys.executable, program, self.results, *options], capture_output=True, text=True
        )
        self.assertEqual(done.returncode, status, done.stderr)
        return done.stderr if status else done.stdout

    def test_a_cell_is_the_best_peers_median_over_wefts(self) -> None:
        rows = rounds("weft", 10, 11, 90) + rounds("socket", 1, 44, 45)
        text = self.report(rows + rounds("socket-c", 21, 22, 23))
        self.assertIn("Best cell: 2.00x (all-reduce of 8 B on 4 hosts)", text)
        self.assertIn("Rounds: 3.", text)
        self.assertIn("539 of the grid's 540 cells are not measured", text)
        self.assertNotIn("lack one of their Socket settings", text)

    def test_no_ratio_spans_two_boots(self) -> None:
        text = self.report(rounds("weft", 10) + rounds("socket", 20, boot="second"))
        self.assertIn("No cell has both", text)

    def test_an_interrupted_boot_does_not_replace_a_whole_one(self) -> None:
        whole = rounds("weft", 10, 10) + rounds("socket", 20, 20)
        cut = rounds("weft", 10, boot="second") + rounds("socket", 30, boot="second")
        text = self.report(whole + cut)
        self.assertIn("Best cell: 2.00x", text)
        self.assertIn("1 cells lack one of their Socket settings", text)

    def test_other_setups_and_data_are_left_out(self) -> None:
        rows, fast = rounds("weft", 10) + rounds("socket", 20), rounds("socket-c", 1)[0]
        rows += [
            replace(fast, data="integers"),
            replace(fast, setup=f"{fast.setup}, 3 cores a rank"),
        ]
        self.assertIn("Best cell: 2.00x", self.report(rows))

    def test_builds_are_mixed_only_on_request(self) -> None:
        other = replace(CELL, size=32)
        rows = rounds("weft", 10) + rounds("socket", 20) + rounds("socket", 20, cell=other)
        rows.append(replace(rounds("weft", 5, cell=other)[0], variant="rebuilt"))
        self.assertIn("Worst cell: 4.00x", self.report(rows))
        mixed = self.report(rows, "--any-build")
        self.assertIn("Worst cell: 2.00x", mixed)
        self.assertIn("2 builds of Weft", mixed)

    def test_versions_of_nccl_are_kept_apart(self) -> None:
        rows = rounds("weft", 10) + rounds("socket", 20)
        rows += [replace(r, machine="NCCL 2.9.9") for r in rounds("weft", 1) + rounds("socket", 3)]
        self.assertIn("Best cell: 2.00x", self.report(rows))
        self.assertIn("Best cell: 3.00x", self.report(rows, "--nccl-version", "2.9.9"))
        refusal = self.report(rows, "--nccl-version", "2.1.0", status=1)
        self.assertIn("choose from 2.9.9, 2.32.7", refusal)

    def test_the_whole_grid_fits_a_log_a_picture_and_a_page(self) -> None:
        picture, page = self.folder / "grid.svg", self.folder / "page.md"
        page.write_text(PAGE.format("stale\n"))
        text = self.report(whole_grid(), "--picture", picture, "--details", page)
        self.assertLess(len(text), 9000)
        self.assertIn(f"Geometric mean of 540 cells: {2 ** (71 / 540):.2f}x", text)
        self.assertIn("Geometric mean of the 72 reference cells: 2.00x", text)
        self.assertIn("Geometric mean of 540 cells: 1.25x", text)
        self.assertIn("Worst cell: 0.50x (all-to-all of 128 MiB on 2 hosts of 2 ranks)", text)
        labels = [label.text for label in ElementTree.parse(picture).iterfind(".//{*}text")]
        self.assertEqual([labels.count(n) for n in ("2.00", "1.00", "0.50")], [72, 467, 1])
        self.assertRegex(page.read_text(), PAGE.format(r"\| Weft's speed(?s:.*)"))
        self.assertIn("| All-to-all | 2 hosts of 2 ranks | 128 MiB (0.50x) |", page.read_text())

    def test_a_page_without_markers_is_left_alone(self) -> None:
        page = self.folder / "page.md"
        page.write_text("prose\n")
        rows = rounds("weft", 10) + rounds("socket", 20)
        self.assertIn("add <!-- grid summary -->", self.report(rows, "--headline", page, status=1))
        self.assertEqual(page.read_text(), "prose\n")

    def test_an_empty_file_says_what_to_run(self) -> None:
        self.assertIn("run nccl_bench.py grid", self.report([], status=1))

    def test_rows_of_both_formats_open(self) -> None:
        row = rounds("weft", 10)[0]
        old = {name: value for name, value in asdict(row).items() if name != "data"}
        self.results.write_text(json.dumps({"format": 1} | old) + "\n")
        nccl_results.append(self.results, row)
        self.assertEqual(nccl_results.read(self.results), [replace(row, data="integers"), row])
