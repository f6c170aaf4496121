"""The grid's ratios in words: compact text for a log, and Markdown for the documentation."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from grid_cells import CELLS, OP_TITLES, REFERENCE_CELLS, Cell, Contest, Layout
from grid_ratios import LEVEL, SOCKETS, Ratio, mean, over_others, ratios, worst_first
from nccl_results import markdown, size_text

# The table marks every cell that is behind, so the text names only the worst.
NAMED_IN_TEXT = 8


def short_size(size: int) -> str:
    return size_text(size).removesuffix("B").removesuffix("i").replace(" ", "")


def lines(found: Sequence[Ratio]) -> dict[tuple[str, Layout], dict[int, Ratio]]:
    """The ratios of each operation and layout, by size."""
    grouped: dict[tuple[str, Layout], dict[int, Ratio]] = defaultdict(dict)
    for one in found:
        grouped[one.cell.op, one.cell.layout][one.cell.size] = one
    return grouped


def figures(found: Sequence[Ratio]) -> Iterator[tuple[str, str]]:
    yield f"Geometric mean of {len(found)} cells", f"{mean(found):.2f}x"
    if reference := [one for one in found if one.cell in REFERENCE_CELLS]:
        whole = len(REFERENCE_CELLS)
        share = "the" if len(reference) == whole else f"{len(reference)} of the"
        yield f"Geometric mean of {share} {whole} reference cells", f"{mean(reference):.2f}x"
    ranked = worst_first(found)
    yield "Best cell", str(ranked[-1])
    yield "Worst cell", str(ranked[0])
    yield f"Cells under {LEVEL}x", str(sum(one.is_behind for one in found))


def caveats(found: Sequence[Ratio]) -> Iterator[str]:
    """What keeps these ratios to Socket from being the whole grid of one build."""
    if missing := set(CELLS) - {one.cell for one in found}:
        yield f"{len(missing)} of the grid's {len(CELLS)} cells are not measured."
    if partial := sum(not set(one.cell.layout.peers) <= set(one.rivals) for one in found):
        yield f"{partial} cells lack one of their Socket settings."
    if (builds := len({one.variant for one in found})) > 1:
        yield f"The cells come from {builds} builds of Weft."


def provenance(found: Sequence[Ratio]) -> str:
    fewest, most = min(one.rounds for one in found), max(one.rounds for one in found)
    rounds = str(most) if fewest == most else f"{fewest} to {most}"
    machines = "; ".join(sorted({one.machine for one in found}))
    return " ".join([f"Rounds: {rounds}. Machine: {machines}.", *caveats(found)])


def text_section(rival: str, found: Sequence[Ratio]) -> str:
    sizes = sorted({one.cell.size for one in found})

    def entry(one: Ratio | None) -> str:
        if not one:
            return "   - "
        return f"{one.value:4.{2 if one.value < 9.995 else 1}f}{'*' if one.is_behind else ' '}"

    table = [f"{'':18}{''.join(f'{short_size(size):>4} ' for size in sizes)}"]
    for (op, layout), line in lines(found).items():
        table.append(f"{op:<14}{layout.label:<4}{''.join(entry(line.get(n)) for n in sizes)}")
    title = f"Weft's speed over {rival}; * is under {LEVEL}x"
    totals = [f"{name}: {value}" for name, value in figures(found)]
    behind = [f"  {one}" for one in worst_first(found)[:NAMED_IN_TEXT] if one.is_behind]
    return "\n".join([title, *(line.rstrip() for line in table), *totals, *behind])


def text(contests: dict[Cell, list[Contest]]) -> str:
    """The ratios to Socket come last, where a log that is cut to its tail keeps them."""
    sections = [text_section(name, found) for name, found in over_others(contests).items()]
    if found := ratios(contests, SOCKETS):
        sections.append(f"{text_section('the best Socket setting', found)}\n{provenance(found)}")
    return "\n\n".join(sections) or "No cell has both Weft and another contender in one boot."


def figure_table(rival: str, found: Sequence[Ratio]) -> str:
    return markdown([f"Weft's speed over {rival}", ""], list(figures(found)))


def behind_table(found: Sequence[Ratio]) -> str:
    body = [
        [
            OP_TITLES[op],
            str(layout),
            ", ".join(f"{size_text(size)} ({one.value:.2f}x)" for size, one in line.items()),
        ]
        for (op, layout), line in lines([one for one in found if one.is_behind]).items()
    ]
    return markdown(["Operation", "Layout", f"Sizes under {LEVEL}x"], body) if body else ""


def headline(found: Sequence[Ratio]) -> str:
    """For the README."""
    parts = [figure_table("the best Socket setting", found), " ".join(caveats(found))]
    return "\n\n".join(filter(None, parts)) + "\n"


def details(found: Sequence[Ratio], others: dict[str, list[Ratio]]) -> str:
    """For the manual."""
    rivals = {"the best Socket setting": found} | {f"`{n}`": own for n, own in others.items()}
    parts = []
    for rival, own in rivals.items():
        parts += [figure_table(rival, own), behind_table(own)]
    return "\n\n".join(filter(None, [*parts, provenance(found)])) + "\n"
