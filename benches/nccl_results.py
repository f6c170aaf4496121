"""The file of measurements, one JSON object a line, and the table made from it."""

import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import rig_path  # noqa: F401
from nccl_data import INTEGERS, describe
from nccl_rig import Environment, RigError

FORMAT = 2
DEFAULT_SOCKET = "socket"
TUNED_SOCKETS = ("socket-a", "socket-b", "socket-c")
DEFAULT_IB = "ib"
# NCCL's own transports with no settings. A setup has only one of them.
DEFAULT_PEERS = (DEFAULT_SOCKET, DEFAULT_IB)


@dataclass(frozen=True)
class Row:
    # Speeds compare only within one machine, boot, setup and data.
    machine: str
    boot: str
    setup: str
    data: str
    contender: str
    # Its settings and the digest of its library, so that a rebuilt plugin is measured afresh.
    variant: str
    round: int
    op: str
    bytes: int
    microseconds: float
    bus_gb_per_s: float
    cores_per_rank: float

    @property
    def nccl(self) -> str:
        """NCCL's version."""
        return self.machine.rpartition("NCCL ")[2]


def read(path: Path) -> list[Row]:
    rows = []
    for number, line in enumerate(path.read_text(errors="replace").splitlines(), 1):
        try:
            fields = json.loads(line)
        except json.JSONDecodeError:
            if line and not line.startswith("{"):
                raise RigError(f"{path}:{number}: this is not a results file") from None
            print(f"{path}:{number}: skipping a row that was cut short", file=sys.stderr)
            continue
        try:
            if (found := fields.pop("format")) == 1:
                # The rig had no other data then.
                fields["data"] = INTEGERS
            elif found != FORMAT:
                raise RigError(f"{path}:{number}: format {found} is not {FORMAT}; use a new file")
            rows.append(Row(**fields))
        except (AttributeError, KeyError, TypeError):
            raise RigError(f"{path}:{number}: this is not a row of results") from None
    return rows


def append(path: Path, row: Row) -> None:
    cut_short = path.read_bytes()[-1:] not in (b"", b"\n")
    with path.open("a") as file:
        file.write("\n" * cut_short + json.dumps({"format": FORMAT} | asdict(row)) + "\n")


def settings_text(settings: Environment) -> str:
    """As they stand in a row's setup."""
    return ", ".join(f"{name}={value}" for name, value in sorted(settings.items()))


def size_text(size: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def figure(rows: Sequence[Row]) -> str:
    if not rows:
        return ""
    cores = statistics.median(row.cores_per_rank for row in rows)
    if rows[0].bytes > 1 << 20:
        return f"{statistics.median(row.bus_gb_per_s for row in rows):.2f} GB/s ({cores:.1f})"
    return f"{statistics.median(row.microseconds for row in rows):.1f} µs ({cores:.1f})"


def ratios(name: str, times: dict[str, float]) -> str:
    """The speed of `name` over that of NCCL's own transport, untuned and at its best tuning."""
    if name not in times:
        return ""
    groups = (DEFAULT_PEERS, TUNED_SOCKETS)
    peers = [min((times[p] for p in group if p in times), default=None) for group in groups]
    return ", ".join(f"{peer / times[name]:.2f}x" if peer else "-" for peer in peers)


def latest(rows: Sequence[Row]) -> list[Row]:
    """The rows that were measured with each contender's last settings and plugin file."""
    variants = {row.contender: row.variant for row in rows}
    return [row for row in rows if row.variant == variants[row.contender]]


def markdown(head: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (head, ["---"] * len(head), *body))


def section(rows: Sequence[Row]) -> str:
    names = list(dict.fromkeys(row.contender for row in rows))
    cases: dict[tuple[str, int], dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in latest(rows):
        cases[row.op, row.bytes][row.contender].append(row)
    rated = [name for name in names if name not in (*DEFAULT_PEERS, *TUNED_SOCKETS)]
    head = ["Operation", "Size", "Rounds", *names, *(f"{n} vs default, tuned" for n in rated)]
    lines = []
    for (op, size), case in sorted(cases.items()):
        times = {n: statistics.median(row.microseconds for row in case[n]) for n in case}
        rounds = str(min(map(len, case.values())))
        figures = [figure(case.get(name, [])) for name in names]
        lines.append([op, size_text(size), rounds, *figures, *(ratios(n, times) for n in rated)])
    title = f"{rows[0].setup}; {rows[0].machine}\nData: {describe(rows[0].data)}"
    return f"{title}\n\n{markdown(head, lines)}\n"


def table(rows: Sequence[Row]) -> str:
    """Markdown: a table of medians for each setup and data."""
    setups: dict[tuple[str, str, str, str], list[Row]] = defaultdict(list)
    for row in rows:
        setups[row.machine, row.boot, row.setup, row.data].append(row)
    key = "Medians, with cores a rank in brackets. GB/s is bus bandwidth; above 1x is faster."
    return "\n".join([*map(section, setups.values()), key])
