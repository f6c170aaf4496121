"""Puts generated text into the documentation."""

from pathlib import Path

import rig_path  # noqa: F401
from nccl_rig import RigError


def write_between(page: Path, name: str, text: str) -> None:
    """Replaces what stands between the page's two markers of that name."""
    opening, closing = f"<!-- {name} -->", f"<!-- end of {name} -->"
    before, _, rest = page.read_text().partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise RigError(f"{page} has no place for the {name}: add {opening} and {closing}")
    page.write_text(f"{before}{opening}\n{text}{closing}{after}")
